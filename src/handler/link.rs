//! Callers' end of a task's commands. The task finishes when the last one is dropped.

use std::sync::mpsc::{self, Receiver, Sender};

use crate::engine::Lane;

pub struct Link<C> {
    commands: Sender<C>,
    /// After `commands`, so that the task finds them closed when it is woken.
    lane: WakeOnDrop,
}

struct WakeOnDrop(Lane);

impl Drop for WakeOnDrop {
    fn drop(&mut self) {
        self.0.wake();
    }
}

impl<C> Link<C> {
    pub fn to(lane: &Lane) -> (Self, Receiver<C>) {
        let (commands, receiver) = mpsc::channel();
        (Self { commands, lane: WakeOnDrop(lane.clone()) }, receiver)
    }

    pub fn send(&self, command: C) {
        // If the lane has gone, whoever waits on the command sees it dropped.
        _ = self.commands.send(command);
        self.lane.0.wake();
    }
}

impl<C> Clone for Link<C> {
    fn clone(&self) -> Self {
        Self { commands: self.commands.clone(), lane: WakeOnDrop(self.lane.0.clone()) }
    }
}
