//! Uploads a file. S3 shows the object only once all of it has arrived.

use std::{
    collections::HashMap,
    fs::File,
    io::{Read, Seek, SeekFrom},
    ops::Range,
    path::Path,
};

use aws_sdk_s3::types::{CompletedMultipartUpload, CompletedPart};
use berth_core::error::{Error, Result};

use super::bucket::{Bucket, Refusal};

const PART_SIZE: u64 = 16 << 20;
/// S3's own limit.
const MAX_PARTS: u64 = 10_000;
/// The key of an object's metadata that holds its note.
pub const NOTE: &str = "berth";

fn metadata_of(note: &str) -> Option<HashMap<String, String>> {
    (!note.is_empty()).then(|| [(NOTE.to_owned(), note.to_owned())].into())
}

pub async fn bytes(bucket: &Bucket, bytes: Vec<u8>, key: &str, note: &str) -> Result<()> {
    let request = bucket.client().put_object().bucket(&bucket.name).key(key);
    let sent = request.set_metadata(metadata_of(note)).body(bytes.into()).send().await;
    sent.map(drop).map_err(|error| bucket.explain_write(key, &error.into()))
}

pub async fn file(
    bucket: &Bucket,
    path: &Path,
    range: Range<u64>,
    key: &str,
    note: &str,
) -> Result<()> {
    let unreadable = |error| Error::io(path, error);
    let mut file = File::open(path).map_err(unreadable)?;
    file.seek(SeekFrom::Start(range.start)).map_err(unreadable)?;
    let size = range.end - range.start;
    let mut file = file.take(size);
    let part_size = PART_SIZE.max(size.div_ceil(MAX_PARTS));
    let mut read_part = || {
        let mut part = Vec::new();
        file.by_ref().take(part_size).read_to_end(&mut part).map(|_| part).map_err(unreadable)
    };
    if size <= part_size {
        return bytes(bucket, read_part()?, key, note).await;
    }

    let client = bucket.client();
    let name = &bucket.name;
    let refused = |refusal: Refusal| bucket.explain_write(key, &refusal);
    let request = client.create_multipart_upload().bucket(name).key(key);
    let begun = request.set_metadata(metadata_of(note)).send().await;
    let id = begun.map_err(|error| refused(error.into()))?.upload_id.unwrap_or_default();
    let send = async {
        let mut parts = CompletedMultipartUpload::builder();
        for number in 1..=size.div_ceil(part_size) as i32 {
            let request =
                client.upload_part().bucket(name).key(key).upload_id(&id).part_number(number);
            let sent = request.body(read_part()?.into()).send().await;
            let etag = sent.map_err(|error| refused(error.into()))?.e_tag;
            let part = CompletedPart::builder().part_number(number).set_e_tag(etag);
            parts = parts.parts(part.build());
        }
        let request = client.complete_multipart_upload().bucket(name).key(key).upload_id(&id);
        let sent = request.multipart_upload(parts.build()).send().await;
        sent.map(drop).map_err(|error| refused(error.into()))
    };
    let outcome = send.await;
    if outcome.is_err() {
        // Parts that are left behind cost money.
        _ = client.abort_multipart_upload().bucket(name).key(key).upload_id(&id).send().await;
    }
    outcome
}
