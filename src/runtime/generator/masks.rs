//! A thread that works out grammars' masks while the model runs. The sampler does any that are left.

use std::sync::{LazyLock, mpsc};

use berth_core::sampling::{Banned, Choice, Pick};

/// In steps. It falls further behind only if it has no core to run on.
const BACKLOG: usize = 16;

static QUEUE: LazyLock<mpsc::SyncSender<Vec<Banned>>> = LazyLock::new(|| {
    let (sender, receiver) = mpsc::sync_channel::<Vec<Banned>>(BACKLOG);
    let work = move || receiver.iter().flatten().for_each(|banned| _ = banned.len());
    _ = std::thread::Builder::new().name("masks".into()).spawn(work);
    sender
});

pub fn start(picks: &[Pick]) {
    let late = picks.iter().filter_map(|pick| match &pick.choice {
        Choice::Sampled(sampling) if matches!(sampling.banned, Banned::Later(_)) => {
            Some(sampling.banned.clone())
        }
        _ => None,
    });
    let late = Vec::from_iter(late);
    if !late.is_empty() {
        _ = QUEUE.try_send(late);
    }
}
