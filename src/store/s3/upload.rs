//! Uploads a file. S3 shows the object only once all of it has arrived.

use std::{fs::File, io::Read, path::Path};

use aws_sdk_s3::types::{CompletedMultipartUpload, CompletedPart};
use berth_core::error::{Error, Result};

use super::bucket::{Bucket, Refusal};

const PART_SIZE: u64 = 16 << 20;
/// S3's own limit.
const MAX_PARTS: u64 = 10_000;

pub async fn file(bucket: &Bucket, path: &Path, key: &str) -> Result<()> {
    let unreadable = |error| Error::io(path, error);
    let file = File::open(path).map_err(unreadable)?;
    let size = path.metadata().map_err(unreadable)?.len();
    let part_size = PART_SIZE.max(size.div_ceil(MAX_PARTS));
    let read_part = || {
        let mut part = Vec::new();
        (&file).take(part_size).read_to_end(&mut part).map(|_| part).map_err(unreadable)
    };
    let client = bucket.client();
    let name = &bucket.name;
    let refused = |refusal: Refusal| bucket.explain_write(key, &refusal);
    if size <= part_size {
        let sent = client.put_object().bucket(name).key(key).body(read_part()?.into()).send().await;
        return sent.map(drop).map_err(|error| refused(error.into()));
    }

    let begun = client.create_multipart_upload().bucket(name).key(key).send().await;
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
