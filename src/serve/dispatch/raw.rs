//! Calls a model's own code, which reads bodies itself and may answer with a stream.

use berth_core::{
    bad_input,
    error::{Error, Kind, Result, shortened},
    memory::Permit,
    raw::{Message, Reply},
};

use super::target::{Passage, Target};

impl Target {
    pub(super) async fn call_handler(&self, message: Message, memory: &Permit) -> Result<Reply> {
        let message = Message { id: self.context.id.clone(), ..message };
        if let Passage::Before(hooks) = &self.passage {
            return self.call_hooks(&**hooks, message, memory).await;
        }
        let service = self.model.services.raw.as_ref();
        let service = service.ok_or_else(|| bad_input!("this model has no handler script"))?;
        service.call(message, self.call(None, memory)).await
    }

    /// Joins a stream, and takes a bad status for an error.
    pub(super) async fn call_handler_whole(
        &self,
        message: Message,
        memory: &Permit,
    ) -> Result<Reply> {
        let mut reply = self.call_handler(message, memory).await?;
        if let Some(mut rest) = reply.rest.take() {
            let mut body = Vec::from(reply.body);
            while let Some(piece) = rest.recv().await {
                let piece = piece?;
                // Growing makes a copy.
                memory.charge(2 * piece.len())?;
                body.extend_from_slice(&piece);
            }
            reply.body = body.into();
        }
        if reply.status >= 400 {
            let message = shortened(&String::from_utf8_lossy(&reply.body), 600);
            return Err(Error::new(Kind::Handler(reply.status), message));
        }
        Ok(reply)
    }
}
