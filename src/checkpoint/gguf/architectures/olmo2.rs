//! OLMo 2, and OLMo 3, which a file tells apart only by its window.

use serde_json::json;

use crate::gguf::architecture::Architecture;

pub const OLMO2: Architecture = Architecture {
    restore: |config, _| {
        if config.is_set("sliding_window") {
            config.set("model_type", "olmo3");
            let theta = config.get::<f64>("rope_local_base_freq")?.or(config.get("rope_theta")?);
            config.set("rope_parameters", json!({"sliding_attention": {"rope_theta": theta}}));
        }
        Ok(())
    },
    ..Architecture::plain("olmo2")
};
