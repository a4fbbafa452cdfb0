//! What an encoder is asked to do, and with which head, labels and tokenizer. An adapter may
//! change any of them.

use std::{path::Path, sync::Arc};

use berth_core::{
    error::{Result, listed},
    task::Task,
};

use super::{
    chain::Chain,
    images::{self, ImageConfig},
    sentence::Sentence,
    tokenizer::EncoderTokenizer,
};
use crate::{
    change::Change,
    json_file::JsonFile,
    labels::Labels,
    modules::ModuleId,
    spec::{Head, ModelSpec, Stage},
    stored::Stored,
    tokenizer::TokenizerConfig,
};

/// How a class's name ends, PEFT's `task_type` for it, and its task.
const CLASSES: [(&str, &str, Task); 6] = [
    ("ForSequenceClassification", "SEQ_CLS", Task::TextClassification),
    ("ForTokenClassification", "TOKEN_CLS", Task::TokenClassification),
    ("ForQuestionAnswering", "QUESTION_ANS", Task::QuestionAnswering),
    ("ForMaskedLM", "", Task::FillMask),
    ("ForImageClassification", "", Task::ImageClassification),
    ("Model", "FEATURE_EXTRACTION", Task::FeatureExtraction),
];

#[derive(Clone)]
pub struct TaskConfig {
    pub task: Task,
    pub labels: Arc<Labels>,
    pub tokenizer: Arc<EncoderTokenizer>,
    pub sentence: Arc<Sentence>,
    /// For a model that takes them.
    pub images: Option<Arc<ImageConfig>>,
    /// Why it cannot do its task, if it cannot.
    pub lacks: Option<String>,
    pub spec: Arc<ModelSpec>,
    /// By module.
    is_present: Vec<bool>,
    /// The head that the checkpoint was trained with. Several may end in one `classifier`.
    trained: Option<Head>,
}

impl Head {
    pub fn of(task: Task) -> Self {
        match task {
            Task::TextClassification
            | Task::ZeroShot
            | Task::Ranking
            | Task::ImageClassification => Self::Sequence,
            Task::ZeroShotImage => Self::Image,
            Task::TokenClassification => Self::Token,
            Task::QuestionAnswering => Self::Span,
            Task::FillMask => Self::Mask,
            Task::SentenceEmbedding => Self::Pooled,
            _ => Self::States,
        }
    }
}

fn task_of_class(class: &str) -> Option<Task> {
    CLASSES.iter().find(|(ending, ..)| class.ends_with(ending)).map(|(.., task)| *task)
}

impl TaskConfig {
    pub(super) fn of_model(
        asked: Option<Task>,
        config: &JsonFile,
        stored: &Stored,
        tokenizer: EncoderTokenizer,
        sentence: Sentence,
    ) -> Result<Self> {
        let class = config.class()?;
        let saved = match class.as_deref().filter(|class| !class.ends_with("ForPreTraining")) {
            _ if stored.spec.verdict().is_some() => Some(Task::Ranking),
            Some(class) => task_of_class(class),
            None => Some(Task::FeatureExtraction),
        };
        let bare = images::bare_task(&stored.spec);
        let saved = saved.map(|task| if task == Task::FeatureExtraction { bare } else { task });
        let implied = if sentence.is_defined { Some(Task::FeatureExtraction) } else { saved };
        let task = match asked.or(implied) {
            Some(Task::FeatureExtraction) if sentence.is_defined => Task::SentenceEmbedding,
            Some(task) => images::task_for(&stored.spec, task).ok_or_else(|| {
                config.lack(format_args!("the task is set to {task}, which this model cannot do"))
            })?,
            None => {
                let class = class.unwrap_or_default();
                let heads = listed(CLASSES[..5].iter().map(|(ending, ..)| ending));
                return Err(config
                    .lack(format_args!("the architecture {class} is not implemented"))
                    .advise(format!("berth has the heads {heads}"))
                    .advise("to serve its states alone, set --task feature-extraction"));
            }
        };
        let mut base = Self {
            task,
            labels: Arc::new(Labels::read(
                &config.section(&[])?,
                stored.spec.verdict().iter().len(),
            )?),
            tokenizer: Arc::new(tokenizer),
            sentence: Arc::new(sentence),
            images: None,
            lacks: None,
            spec: stored.spec.clone(),
            is_present: stored.parameters.iter().map(Option::is_some).collect(),
            trained: saved
                .map(Head::of)
                .filter(|head| [Head::Sequence, Head::Token, Head::Span].contains(head)),
        };
        base.lacks = base.missing_part();
        if let Some(id) = base.labelled_module().filter(|_| base.lacks.is_none()) {
            let count = base.spec.modules.all[id].shape.outputs();
            base.labels = Arc::new(Labels::read(config, count)?);
        }
        Ok(base)
    }

    /// `peft` is the adapter's `adapter_config.json`.
    pub(crate) fn for_adapter(
        &self,
        folder: &Path,
        peft: &JsonFile,
        changes: &[(ModuleId, Change)],
    ) -> Result<Self> {
        let config = JsonFile::read_if_present(&folder.join("config.json"))?;
        let mut adapted = Self { task: self.task_of_adapter(peft, &config)?, ..self.clone() };
        let tokenizer = TokenizerConfig::read(folder)?;
        let chain = Chain::read(folder)?;
        if chain
            .verdict(self.spec.vocabulary())?
            .is_some_and(|own| Some(own) != self.spec.verdict())
        {
            return Err(peft.refuse("its LogitScore is not that of its base"));
        }
        if chain.splade()?.is_some() && !self.spec.is_sparse(Head::Pooled) {
            let cause = "it has a SpladePooling, and its base has none";
            return Err(peft.refuse(cause).advise("set --pooling splade"));
        }
        if chain.has_pooling() {
            let mut sentence = Sentence::read(folder, &chain, &config)?;
            sentence.own_stages =
                Some(chain.host_stages(self.spec.hidden() * sentence.pooling.len())?);
            sentence.max_length = sentence.max_length.or(tokenizer.max_length()?);
            adapted.sentence = Arc::new(sentence);
            adapted.task = Task::SentenceEmbedding;
        }
        let head = Head::of(adapted.task);
        let is_in = |stages: &[Stage], id| stages.iter().any(|stage| stage.module() == Some(id));
        for (id, change) in changes {
            let module = &self.spec.modules.all[*id];
            let is_other_head = module.is_optional && !is_in(self.spec.stages(head), *id);
            // The pooler is trained along with all else, and the scorer follows the embedding.
            if is_other_head && module.path != "pooler.dense" && *id != self.spec.modules.lm_head {
                let path = &module.path;
                let task = adapted.task;
                let cause = format!("it has weights for {path}, which {task} does not use");
                let advice = "set task_type to SEQ_CLS, TOKEN_CLS or QUESTION_ANS";
                return Err(peft.refuse(cause).advise(advice));
            }
            if let Some(weight) = &change.weight {
                let keeps_bias = self.is_present[*id] && weight.shape() == module.shape.of_weight();
                adapted.is_present[*id] = !module.has_bias || change.bias.is_some() || keeps_bias;
                adapted.trained = if module.has_labels { Some(head) } else { adapted.trained };
            }
        }
        if let Some(part) = adapted.missing_part() {
            let task = adapted.task;
            let cause = format!("{task} needs {part}, which neither the adapter nor its base has");
            return Err(peft.refuse(cause).advise("train it with that module in modules_to_save"));
        }
        adapted.lacks = None;
        if let Some(id) = adapted.labelled_module() {
            let change = changes.iter().find(|(changed, _)| *changed == id);
            let rows = change.and_then(|(_, change)| change.weight.as_ref()?.rows());
            let count = rows.unwrap_or(self.spec.modules.all[id].shape.outputs());
            let is_like_base = head == Head::of(self.task) && count == self.labels.names.len();
            if config.is_set("id2label") || config.is_set("problem_type") || !is_like_base {
                adapted.labels = Arc::new(Labels::read(&config, count)?);
            }
            if adapted.task == Task::Ranking && count > 1 {
                adapted.task = Task::TextClassification;
            }
        }
        adapted.tokenizer =
            self.tokenizer.of_adapter(&tokenizer)?.map_or(adapted.tokenizer, Arc::new);
        Ok(adapted)
    }

    /// The base's own task stands where it has the same head, as zero-shot and ranking do.
    fn task_of_adapter(&self, peft: &JsonFile, config: &JsonFile) -> Result<Task> {
        let trained = match peft.get::<String>("task_type")? {
            Some(name) if name == "CAUSAL_LM" && self.spec.verdict().is_some() => None,
            Some(name) => {
                let Some(&(.., task)) = CLASSES.iter().find(|(_, known, _)| *known == name) else {
                    let cause = format!("task_type is {name}, and this base is an encoder");
                    return Err(peft.refuse(cause));
                };
                Some(task)
            }
            None => {
                let class = peft.section(&["auto_mapping"])?.get("base_model_class")?;
                class.or(config.class()?).as_deref().and_then(task_of_class)
            }
        };
        Ok(match trained {
            // Every task on images is done through the same modules, unless it is to classify.
            Some(task) if self.images.is_some() && task != Task::ImageClassification => {
                if self.task == Task::ImageClassification { Task::ImageFeatures } else { self.task }
            }
            Some(Task::FeatureExtraction) if self.task == Task::SentenceEmbedding => self.task,
            Some(Task::FillMask) if self.spec.is_sparse(Head::of(self.task)) => self.task,
            Some(task) if Head::of(task) != Head::of(self.task) => task,
            _ => self.task,
        })
    }

    fn labelled_module(&self) -> Option<ModuleId> {
        let last = self.spec.stages(Head::of(self.task)).last()?.module();
        last.filter(|&id| self.spec.modules.all[id].has_labels)
    }

    pub fn missing_weights(&self, head: Head) -> Option<String> {
        let mut needed = self.spec.stages(head).iter().filter_map(Stage::module);
        let id = needed.find(|&id| !self.is_present[id])?;
        Some(format!("the weights of {}", self.spec.modules.all[id].path))
    }

    fn missing_part(&self) -> Option<String> {
        let head = Head::of(self.task);
        if let Some(weights) = self.missing_weights(head) {
            return Some(weights);
        }
        let is_untrained = self.trained.is_some_and(|trained| trained != head);
        (self.labelled_module().is_some() && is_untrained)
            .then(|| "a classifier that was trained for it".to_owned())
    }
}
