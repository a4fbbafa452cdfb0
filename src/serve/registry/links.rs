//! Fetches the images and recordings that requests link to.

use berth_core::{error::Result, media::Media, memory::Permit};
use berth_store::Store;

use super::{Registry, sources};

impl Registry {
    /// Fetches the file, if it is a link that the settings allow.
    pub async fn resolve(&self, media: &mut Media, memory: &Permit) -> Result<()> {
        let Media::Link(link) = media else { return Ok(()) };
        let settings = self.loader.settings.clone();
        let link = sources::confine_link(link, &settings)?;
        let memory = memory.clone();
        let read =
            move |store: &mut Store| store.read_link(&link, &settings.max_request_size, &memory);
        *media = Media::File(self.loader.store.fork().off_thread(read).await?);
        Ok(())
    }
}
