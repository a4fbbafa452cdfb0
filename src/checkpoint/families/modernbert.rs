//! ModernBERT: an encoder with rotary positions and gated MLPs, most of whose layers see only
//! nearby tokens.

use berth_core::error::Result;
use serde_json::json;

use super::{
    family::Family,
    sizes::{SizeKeys, Sizes, is_sliding},
};
use crate::{
    activation::Activation,
    json_file::JsonFile,
    modules::{ModuleId, Modules, Norm, Scope},
    rope::Rope,
    spec::{
        AttentionSpec, Branch, Head, HeadSpec, MlpSpec, ModelSpec, Norms, Pooling, Stage, Window,
    },
    tokenizer::{Class, Style},
};

pub const FAMILY: Family = Family {
    model_type: "modernbert",
    class: "ModernBert",
    tokenizer: Style::Always(Class::Plain),
    describe,
};

struct ModernBert<'a> {
    config: &'a JsonFile,
    sizes: Sizes,
    norm: Norm,
    norm_bias: bool,
}

fn describe(config: &JsonFile) -> Result<ModelSpec> {
    config.refuse_set(&["is_causal"])?;
    let global_theta = config.positive_or("global_rope_theta", 1.6e5)?;
    // An absent one is 10,000, and a null one is the global one.
    let local_theta =
        if config.fields.contains_key("local_rope_theta") { global_theta } else { 1e4 };
    let local_theta = config.positive_or("local_rope_theta", local_theta)?;
    let config =
        &config.with_defaults(json!({"vocab_size": 50_368, "max_position_embeddings": 8192}));
    let model = ModernBert {
        config,
        sizes: Sizes::read(config, &SizeKeys::BERT)?,
        norm: Norm::Layer(config.epsilon_or("norm_eps", 1e-5)?),
        norm_bias: config.or("norm_bias", false)?,
    };
    let Sizes { vocabulary, hidden, layers, positions, .. } = model.sizes;
    let prefixes = &["model.", "0.auto_model.", "0.model."];
    let mut modules = Modules::new(prefixes, "embeddings.tok_embeddings", vocabulary, hidden);
    let norm = Some(model.norm(&mut modules.under(""), "embeddings.norm"));
    let blocks = (0..layers).map(|index| model.block(&mut modules, index));
    let blocks = blocks.collect::<Result<_>>()?;
    let final_norm = Some(model.norm(&mut modules.under(""), "final_norm"));
    let heads = model.heads(&mut modules)?;
    let mut spec = ModelSpec { heads, ..ModelSpec::new(modules, blocks, positions) };
    spec.stack.input.norm = norm;
    spec.stack.final_norm = final_norm;
    spec.stack.ropes = vec![
        model.rope("full_attention", global_theta)?,
        model.rope("sliding_attention", local_theta)?,
    ];
    Ok(spec)
}

impl ModernBert<'_> {
    fn norm(&self, scope: &mut Scope<'_>, name: &str) -> ModuleId {
        scope.norm(name, self.sizes.hidden, self.norm, self.norm_bias)
    }

    fn rope(&self, layer_type: &str, theta: f64) -> Result<Rope> {
        let config = self.config;
        let parameters = Rope::scaled_layer_parameters(config, layer_type, theta)?;
        Rope::of_whole_heads(config, &parameters, self.sizes.head_size)
    }

    fn block(&self, modules: &mut Modules, index: usize) -> Result<Vec<Branch>> {
        let config = self.config;
        let Sizes { hidden, intermediate, .. } = self.sizes;
        let pattern = config.size_or("global_attn_every_n_layers", 3)?;
        let is_sliding = is_sliding(config, index)?.unwrap_or(!index.is_multiple_of(pattern));
        let radius = config.or("sliding_window", config.size_or("local_attention", 128)? / 2)?;
        let window =
            if is_sliding { Window { before: radius, after: radius } } else { Window::ALL };
        let attention_bias = config.or("attention_bias", false)?;
        let mlp_bias = config.or("mlp_bias", false)?;

        let mut layer = modules.under(format!("layers.{index}."));
        let qkv = layer.fused("attn.Wqkv", &self.sizes.qkv_widths(), hidden, attention_bias);
        let output = layer.linear("attn.Wo", hidden, hidden, attention_bias);
        let attention = AttentionSpec {
            rope: Some(usize::from(is_sliding)),
            ..self.sizes.attention(qkv, output, window)
        };
        // The embeddings' own norm comes just before the first.
        let input = (index > 0).then(|| self.norm(&mut layer, "attn_norm"));
        let mlp_norm = self.norm(&mut layer, "mlp_norm");
        let mlp = MlpSpec::new(
            layer.fused("mlp.Wi", &[intermediate; 2], hidden, mlp_bias),
            Activation::read(config, "hidden_activation", Activation::Gelu)?,
            layer.linear("mlp.Wo", intermediate, hidden, mlp_bias),
        );
        Ok(vec![
            Branch::new(Norms { input, ..Norms::default() }, attention),
            Branch::new(Norms::pre(mlp_norm), mlp),
        ])
    }

    /// They all start alike.
    fn heads(&self, modules: &mut Modules) -> Result<Vec<HeadSpec>> {
        let config = self.config;
        let Sizes { vocabulary, hidden, .. } = self.sizes;
        let mut head = modules.optional();
        let dense = head.linear("head.dense", hidden, hidden, config.or("classifier_bias", false)?);
        let activation = Activation::read(config, "classifier_activation", Activation::Gelu)?;
        let norm = self.norm(&mut head, "head.norm");
        let classifier = head.classifier("classifier", hidden, true);
        let lm_head = head.linear("decoder", hidden, vocabulary, config.or("decoder_bias", true)?);
        modules.set_lm_head(lm_head, config.or("tie_word_embeddings", true)?);
        let ending_in = |head, last| {
            let last = Stage::Linear(last, Activation::Identity);
            HeadSpec::new(head, vec![Stage::Linear(dense, activation), Stage::Norm(norm), last])
        };
        let pooling = match config.or("classifier_pooling", "cls".to_owned())?.as_str() {
            "cls" => vec![Pooling::Cls],
            "mean" => vec![Pooling::Mean],
            other => {
                return Err(config
                    .refuse(format_args!("classifier_pooling is {other:?}, and not cls or mean")));
            }
        };
        Ok(vec![
            HeadSpec { pooling, ..ending_in(Head::Sequence, classifier) },
            ending_in(Head::Token, classifier),
            ending_in(Head::Span, classifier),
            ending_in(Head::Mask, lm_head),
        ])
    }
}
