//! The parameters of a v2 request that berth does not read.

use std::sync::Once;

use berth_core::{
    bail,
    error::{Result, quoted},
};

/// Refuses parameters that would have changed the answer, and warns of the others once.
pub fn pass_over<'a>(names: impl Iterator<Item = &'a String>) -> Result<()> {
    static WARNING: Once = Once::new();
    for name in names {
        if ["classification", "sequence_id", "shared_memory_region"].contains(&name.as_str()) {
            bail!("the parameter {name} is not supported");
        }
        WARNING.call_once(|| {
            tracing::warn!(
                parameter = quoted(name),
                "v2 parameters that berth does not know have no effect"
            )
        });
    }
    Ok(())
}
