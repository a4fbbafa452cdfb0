//! Callers' end of a task's commands. The task finishes when the last one is dropped.

use std::sync::mpsc::{self, Receiver, Sender};

use berth_engine::Lane;

pub struct Link<C> {
    commands: Sender<C>,
    /// After `commands`, so that the task finds them closed when dropping this wakes it.
    lane: Lane,
}

impl<C> Link<C> {
    pub fn to(lane: &Lane) -> (Self, Receiver<C>) {
        let (commands, receiver) = mpsc::channel();
        (Self { commands, lane: lane.clone() }, receiver)
    }

    pub fn send(&self, command: C) {
        // If the lane has gone, whoever waits on the command sees it dropped.
        _ = self.commands.send(command);
        self.lane.wake();
    }
}

impl<C> Clone for Link<C> {
    fn clone(&self) -> Self {
        Self { commands: self.commands.clone(), lane: self.lane.clone() }
    }
}
