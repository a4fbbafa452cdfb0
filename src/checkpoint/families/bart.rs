//! BART, and the parts of it that Marian and Whisper start from.

use berth_core::{error::Result, tensor::HostTensor};
use serde_json::json;

use super::{
    family::Family,
    seq2seq,
    sizes::{SizeKeys, Sizes},
    transformer::Transformer,
};
use crate::{
    activation::Activation,
    json_file::JsonFile,
    modules::Modules,
    spec::{Front, Head, HeadSpec, ModelSpec, Pooling, Stack, Stage, Window},
    tokenizer::{Class, Style},
};

pub const FAMILY: Family = Family {
    model_type: "bart",
    class: "BartForConditionalGeneration",
    tokenizer: Style::Usually(Class::Roberta),
    describe,
};

/// Its tables of positions start with two rows that nothing reads.
const FIRST_POSITION: usize = 2;

/// An encoder or a decoder.
pub struct Half {
    pub name: &'static str,
    pub model: Transformer,
}

fn describe(config: &JsonFile) -> Result<ModelSpec> {
    let config = &config.with_defaults(json!({"decoder_start_token_id": 2}));
    let mut spec = text_to_text(config, |half, modules| {
        let mut stack = half.stack(modules, FIRST_POSITION);
        let path = format!("{}.layernorm_embedding", half.name);
        stack.input.norm = Some(half.model.norm(&mut modules.under(""), &path));
        Ok(stack)
    })?;
    let hidden = spec.hidden();
    let mut head = spec.modules.optional();
    let stages = vec![
        Stage::Linear(
            head.linear("classification_head.dense", hidden, hidden, true),
            Activation::Tanh,
        ),
        Stage::Linear(
            head.classifier("classification_head.out_proj", hidden, true),
            Activation::Identity,
        ),
    ];
    spec.heads.push(HeadSpec::pooled(Head::Sequence, &[Pooling::LastToken], stages));
    Ok(spec)
}

/// With its norms after each sum, and a bias for each token's logit. `stack` describes each half.
pub fn text_to_text(
    config: &JsonFile,
    stack: impl Fn(&Half, &mut Modules) -> Result<Stack>,
) -> Result<ModelSpec> {
    let config = &config.with_defaults(json!({"max_position_embeddings": 1024}));
    let mut halves = Half::both(config, ["max_position_embeddings"; 2])?;
    let Sizes { vocabulary, hidden, positions, .. } = halves[0].model.sizes;
    let mut modules = seq2seq::modules(vocabulary, hidden);
    let scale = config.or("scale_embedding", false)?.then(|| (hidden as f64).sqrt());
    let [encoder, decoder] = halves.each_mut().map(|half| -> Result<Stack> {
        half.model.norms_first = false;
        let mut stack = stack(half, &mut modules)?;
        stack.input.scale = scale;
        Ok(stack)
    });
    let lm_head = modules.under("").linear("lm_head", hidden, vocabulary, true);
    modules.all[lm_head].is_reshaped = true;
    modules.set_lm_head(lm_head, config.or("tie_word_embeddings", true)?);
    let zeros = HostTensor::from_floats(vec![vocabulary], &vec![0.0; vocabulary])?;
    modules.computed.push(("lm_head.bias".into(), zeros));
    seq2seq::spec(config, modules, Front::Tokens, [encoder?, decoder?], [positions; 2])
}

impl Half {
    /// The encoder comes first, as does the key of its number of positions.
    pub fn both(config: &JsonFile, positions: [&'static str; 2]) -> Result<[Self; 2]> {
        let activation = Activation::read(config, "activation_function", Activation::Gelu)?;
        let half = |name,
                    [intermediate, layers, heads, positions]: [&'static str; 4]|
         -> Result<Self> {
            let hidden = "d_model";
            let keys =
                SizeKeys { hidden, intermediate, layers, heads, positions, has_head_keys: false };
            Ok(Self {
                name,
                model: Transformer { activation, ..Transformer::read(config, &keys)? },
            })
        };
        Ok([
            half(
                "encoder",
                ["encoder_ffn_dim", "encoder_layers", "encoder_attention_heads", positions[0]],
            )?,
            half(
                "decoder",
                ["decoder_ffn_dim", "decoder_layers", "decoder_attention_heads", positions[1]],
            )?,
        ])
    }

    /// Its blocks, and its table of positions.
    pub fn stack(&self, modules: &mut Modules, first_position: usize) -> Stack {
        let Self { name, model } = self;
        let Sizes { hidden, layers, positions, .. } = model.sizes;
        let is_decoder = *name == "decoder";
        let window = if is_decoder { Window::CAUSAL } else { Window::ALL };
        let mut blocks = Vec::new();
        for index in 0..layers {
            let layer = &mut modules.under(format!("{name}.layers.{index}."));
            let own = model.attention(layer, ["self_attn", "out_proj"], window);
            let mut block = vec![model.branch(layer, "self_attn_layer_norm", own)];
            if is_decoder {
                let cross =
                    model.attention(layer, ["encoder_attn", "out_proj"], window).into_cross();
                block.push(model.branch(layer, "encoder_attn_layer_norm", cross));
            }
            let mlp = model.mlp(layer, ["fc1", "fc2"]);
            block.push(model.branch(layer, "final_layer_norm", mlp));
            blocks.push(block);
        }
        let mut stack = Stack::new(hidden, blocks);
        let path = format!("{name}.embed_positions");
        let table = modules.under("").embedding(&path, first_position + positions, hidden);
        stack.input.positions = Some(table);
        stack.input.first_position = first_position;
        stack
    }
}
