//! Cuts a request for a task into parts, tokenises or decodes each off the I/O threads, and puts
//! the answers together.

use std::sync::Arc;

use berth_codec::{
    Fields, Group, audio, image,
    tasks::{
        Answers, Inputs, Purpose,
        options::{self, Effort},
    },
};
use berth_core::{
    bad_input,
    error::Result,
    memory::Permit,
    task::{Item, Options, Outputs, Request, Task},
};
use futures_util::{StreamExt, stream};

use parking_lot::Mutex;

use super::target::{AT_ONCE, Target};
use crate::pool::{INLINE_BYTES, TOKENISING_COST};

/// A part is one turn in the model's queue, and one of a thread.
const PART_ITEMS: usize = 16;
const PART_BYTES: usize = 8 << 10;
/// About how much of one request is worked on at once.
const BYTES_AT_ONCE: usize = 4 << 20;
/// About what an image takes once it has been resized for a model.
const PREPARED_IMAGE: usize = 1 << 20;

struct Part {
    adapter: Option<String>,
    first_index: usize,
    items: Vec<Item>,
    weight: usize,
}

/// How much of a part an item fills.
fn weight(item: &Item, effort: Effort) -> usize {
    match item {
        // Each file has its own part, so that they are decoded side by side.
        Item::Media(_) => item.size().max(PART_BYTES),
        _ => item.size().max(PART_BYTES / PART_ITEMS) * effort.repeats + effort.added_bytes,
    }
}

/// The routes for embeddings have strings. One is an image if it is a data URL of one, or if the model
/// takes nothing else.
fn find_images(groups: &mut [Group<Item>], takes_text: bool) -> Result<()> {
    for item in groups.iter_mut().flat_map(|group| &mut group.items) {
        if let Item::Text(text) = item
            && (!takes_text || text.starts_with("data:image/"))
        {
            *item = Item::Media(image::from_text(text.as_bytes())?);
        }
    }
    Ok(())
}

fn cut_into_parts(groups: Vec<Group<Item>>, effort: Effort) -> Vec<Part> {
    let mut parts = Vec::<Part>::new();
    let mut index = 0;
    for Group { adapter, items } in groups {
        let mut room = 0;
        for item in items {
            let size = weight(&item, effort);
            match parts.last_mut().filter(|_| size <= room) {
                Some(part) => {
                    part.items.push(item);
                    part.weight += size;
                }
                None => {
                    let adapter = adapter.clone();
                    parts.push(Part {
                        adapter,
                        first_index: index,
                        items: vec![item],
                        weight: size,
                    });
                    room = PART_BYTES;
                }
            }
            room = room.saturating_sub(size);
            index += 1;
        }
    }
    parts
}

/// What the parts of one request have in common.
struct Shared {
    is_list: bool,
    purpose: Purpose,
    parameters: Fields,
    /// As they were read for each task, since each adapter can have its own.
    options: Mutex<Vec<(Task, Arc<Options>)>>,
}

impl Shared {
    fn options_for(&self, task: Task) -> Result<Arc<Options>> {
        let mut known = self.options.lock();
        if let Some((_, options)) = known.iter().find(|(other, _)| *other == task) {
            return Ok(options.clone());
        }
        let options = Arc::new(options::read(self.parameters.clone(), task, self.purpose)?);
        Ok(known.push_mut((task, options)).1.clone())
    }
}

impl Target {
    /// Also returns about how many bytes the answers hold.
    pub(super) async fn perform(
        &self,
        inputs: Inputs,
        memory: &Permit,
    ) -> Result<(Answers, usize)> {
        let Inputs { mut groups, is_list, mut parameters, purpose, .. } = inputs;
        parameters.fall_back_on(&self.parameters);
        let task = self.model.services.task.as_ref().map(|service| service.task(None));
        let effort = options::effort(&parameters, task);
        let info = &self.model.services.info;
        let takes_text = info.embeds_images.then_some(info.text.is_some());
        let size_of = |item: &Item| size_of_val(item) + takes_text.map_or(0, |_| item.size());
        let size = groups.iter().flat_map(|group| &group.items).map(size_of).sum();
        let cut = move || {
            takes_text.map_or(Ok(()), |takes_text| find_images(&mut groups, takes_text))?;
            Ok(cut_into_parts(groups, effort))
        };
        let parts = self.context.offload(size, cut).await?;
        let bytes: usize = parts.iter().map(|part| part.weight).sum();
        let at_once = (BYTES_AT_ONCE * parts.len() / bytes.max(1))
            .max(self.context.app.settings.threads + 1)
            .min(AT_ONCE);

        let shared = Arc::new(Shared { is_list, purpose, parameters, options: Mutex::default() });
        let mut finished = stream::iter(parts)
            .map(|part| self.answer_part(part, shared.clone(), memory.part()))
            .buffered(at_once);
        let mut answers = Vec::new();
        let mut size = 0;
        while let Some(part) = finished.next().await {
            let (part_answers, part_size) = part?;
            answers.extend(part_answers);
            size += part_size;
        }
        Ok((answers, size))
    }

    /// Fetches a part's file if it is a link, and returns about the memory that decoding it takes. A
    /// small file can hold many pixels, and turning or resizing them makes a copy.
    async fn decoded_size(&self, part: &mut Part, memory: &Permit) -> Result<usize> {
        let [Item::Media(media)] = &mut part.items[..] else { return Ok(0) };
        Box::pin(self.context.app.registry.resolve(media, memory)).await?;
        let file = media.clone().into_file()?;
        let model = self.model.clone();
        let size = file.len();
        let measure = move || {
            Ok(match model.task() {
                Some(Task::SpeechRecognition) => {
                    audio::decoded_size(file, &model.settings.max_audio_duration)
                }
                _ => image::decoded_size(&file, &model.settings.max_image_pixels)
                    .map(|size| 2 * size),
            })
        };
        Ok(PREPARED_IMAGE + self.context.offload(size, measure).await?.unwrap_or(0))
    }

    /// Also returns about how many bytes the answers hold. Each part holds only its own adapter,
    /// so that a list can name more than fit in memory.
    async fn answer_part(
        &self,
        mut part: Part,
        shared: Arc<Shared>,
        memory: Permit,
    ) -> Result<(Answers, usize)> {
        let decoded_size = self.decoded_size(&mut part, &memory).await?;
        memory.wait_for(decoded_size).await?;
        let call = self.call(self.load_adapter(part.adapter.as_deref()).await?, &memory);
        let model = self.model.clone();
        // It is never done on an I/O thread, since even a short text takes a while.
        let size = (TOKENISING_COST * part.weight).max(decoded_size).max(INLINE_BYTES + 1);
        let begin = move || {
            let lacks_task = || match shared.purpose {
                Purpose::Transcription => bad_input!("model {} takes no recordings", model.name),
                _ => bad_input!("model {} neither embeds nor ranks text", model.name),
            };
            let service = model.services.task.as_ref().ok_or_else(lacks_task)?;
            let task = shared.purpose.task(service.task(call.adapter.as_deref()))?;
            let first_index = shared.is_list.then_some(part.first_index);
            let request =
                Request { items: part.items, first_index, options: shared.options_for(task)? };
            Ok((task, model.metrics.decode.time(|| service.begin(request, call))?))
        };
        let (task, running) = self.context.admit(size, begin).await?;
        memory.shrink_to(PREPARED_IMAGE);
        let Outputs { size, finish } = running.await?;
        let finish = move || {
            let answers: Answers = finish()?.into_iter().map(|answer| (task, answer)).collect();
            let size = answers.iter().map(|(_, answer)| answer.cost()).sum();
            memory.hand_over(size).map(|()| (answers, size))
        };
        self.context.offload(size, finish).await
    }
}
