//! Cuts a request for a task into parts, tokenises or decodes each off the I/O threads, and puts
//! the answers together.

use std::{sync::Arc, time::Duration};

use berth_codec::{
    Fields, Group, image,
    tasks::{Answers, Inputs, Purpose, options},
};
use berth_core::{
    bad_input,
    error::{Error, Kind, Result},
    task::{Content, Item, Outputs, Request},
    units::Size,
};
use futures_util::{StreamExt, stream};

use super::target::Target;
use crate::{pool::NEVER_INLINE, request_memory::MemoryPermit};

/// A part is one place in the model's queue, and one turn of a thread.
const PART_ITEMS: usize = 16;
const PART_BYTES: usize = 8 << 10;
/// About how much of one request is worked on at once.
const BYTES_AT_ONCE: usize = 4 << 20;
/// About what an image takes once it has been resized for a model.
const PREPARED_IMAGE: usize = 1 << 20;
const MEMORY_RETRY: Duration = Duration::from_millis(5);
const MAX_ANSWERS: Size = Size(256 << 20);

struct Part {
    adapter: Option<String>,
    first_index: usize,
    items: Vec<Item>,
}

/// How much of a part an item fills, when its work is done `repeats` times.
fn weight(item: &Item, repeats: usize) -> usize {
    match item {
        // Each image has its own part, so that they are decoded side by side.
        Item::Image(_) => item.size().max(PART_BYTES),
        _ => item.size().max(PART_BYTES / PART_ITEMS) * repeats,
    }
}

fn cut_into_parts(groups: Vec<Group<Item>>, repeats: usize) -> Vec<Part> {
    let mut parts = Vec::<Part>::new();
    let mut index = 0;
    for Group { adapter, items } in groups {
        let mut room = 0;
        for item in items {
            let size = weight(&item, repeats);
            match parts.last_mut().filter(|_| size <= room) {
                Some(part) => part.items.push(item),
                None => {
                    let adapter = adapter.clone();
                    parts.push(Part { adapter, first_index: index, items: vec![item] });
                    room = PART_BYTES;
                }
            }
            room = room.saturating_sub(size);
            index += 1;
        }
    }
    parts
}

impl Target {
    /// Also returns about how many bytes the answers hold.
    pub(super) async fn perform(&self, inputs: Inputs) -> Result<(Answers, usize)> {
        let Inputs { groups, is_list, mut parameters, purpose, .. } = inputs;
        parameters.fall_back_on(&self.parameters);
        let task = self.model.services.task.as_ref().map(|service| service.task(None));
        let repeats = options::repeats(&parameters, task);
        let items = groups.iter().flat_map(|group| &group.items);
        let bytes: usize = items.map(|item| weight(item, repeats)).sum();
        let parts = cut_into_parts(groups, repeats);
        let at_once = (BYTES_AT_ONCE * parts.len() / bytes.max(1))
            .max(self.context.app.settings.threads + 1)
            .min(self.at_once());

        let under_way = Arc::new(());
        let mut finished = stream::iter(parts)
            .map(|part| self.answer_part(part, is_list, &parameters, purpose, &under_way))
            .buffered(at_once);
        let mut answers = Vec::new();
        let mut size = 0;
        while let Some(part) = finished.next().await {
            let (part_answers, part_size) = part?;
            answers.extend(part_answers);
            size += part_size;
            if size as u64 > MAX_ANSWERS.0 {
                let message = format!("the answers pass {MAX_ANSWERS}; send fewer inputs");
                return Err(Error::new(Kind::TooLarge, message));
            }
        }
        Ok((answers, size))
    }

    /// A small file can hold many pixels, and turning or resizing them makes a copy. A part waits
    /// only while others of its own request are `under_way`, since they will give room back.
    async fn permit_for(&self, part: &Part, under_way: &Arc<()>) -> Result<MemoryPermit> {
        let [Item::Image(file)] = &part.items[..] else { return self.context.memory.annex(0) };
        let file = file.clone();
        let model = self.model.clone();
        let size = file.len();
        let measure = move || Ok(image::decoded_size(&file, &model.settings.max_image_pixels));
        let size = PREPARED_IMAGE + 2 * self.pool().run(size, measure).await?.unwrap_or(0);
        loop {
            match self.context.memory.annex(size) {
                Err(error) if error.kind == Kind::Full && Arc::strong_count(under_way) > 1 => {
                    tokio::time::sleep(MEMORY_RETRY).await
                }
                outcome => return outcome,
            }
        }
    }

    /// Also returns about how many bytes the answers hold. Each part holds only its own adapter,
    /// so that a list can name more than fit in memory.
    async fn answer_part(
        &self,
        part: Part,
        is_list: bool,
        parameters: &Fields,
        purpose: Purpose,
        under_way: &Arc<()>,
    ) -> Result<(Answers, usize)> {
        let permit = self.permit_for(&part, under_way).await?;
        let _counted = under_way.clone();
        let call = self.call(self.load_adapter(part.adapter.as_deref()).await?);
        let model = self.model.clone();
        let parameters = parameters.clone();
        let begin = move || {
            let lacks_task = || bad_input!("model {} neither embeds nor ranks text", model.name);
            let service = model.services.task.as_ref().ok_or_else(lacks_task)?;
            let task = purpose.task(service.task(call.adapter.as_deref()))?;
            let options = Arc::new(options::read(parameters, task)?);
            let first_index = is_list.then_some(part.first_index);
            let request = Request { items: part.items, first_index, options };
            let running = model.metrics.decode.time(|| service.begin(request, call))?;
            permit.shrink_to(PREPARED_IMAGE);
            Ok((task, running, permit))
        };
        let (task, running, _permit) = self.pool().admit(NEVER_INLINE, begin).await?;
        let Outputs { size, finish } = running.await?;
        let finish = move || {
            let answers: Answers = finish()?.into_iter().map(|answer| (task, answer)).collect();
            let size = answers.iter().map(|(_, answer)| match &answer.content {
                Content::Json(value) => 4 * value.to_string().len(),
                Content::Numbers(numbers) => numbers.size_in_bytes(),
            });
            let size = size.sum();
            Ok((answers, size))
        };
        self.pool().run(size, finish).await
    }
}
