//! Finds the objects that a key or prefix stands for, and explains S3's refusals.

use std::collections::BTreeSet;

use aws_sdk_s3::{
    Client,
    error::{ProvideErrorMetadata, SdkError},
};
use berth_core::{
    bad_input, bail,
    error::{Error, Kind, Result},
};

use super::client::{self, Connection};

pub const MAX_OBJECTS: usize = 100_000;

pub struct Object {
    pub key: String,
    pub size: u64,
    pub etag: Option<String>,
}

impl Object {
    /// What follows `prefix`, which its key starts with.
    pub fn name_after(&self, prefix: &str) -> &str {
        self.key[prefix.len()..].trim_start_matches('/')
    }
}

#[derive(Clone)]
pub struct Bucket {
    pub name: String,
    connection: Connection,
}

/// A request that S3 did not serve.
pub struct Refusal {
    pub status: Option<u16>,
    /// Where the bucket really is, if S3 said.
    region: Option<String>,
    cause: String,
}

impl<E: ProvideErrorMetadata + std::error::Error + 'static> From<SdkError<E>> for Refusal {
    fn from(error: SdkError<E>) -> Self {
        let response = error.raw_response();
        let status = response.map(|response| response.status().as_u16());
        let region = response
            .and_then(|response| response.headers().get("x-amz-bucket-region"))
            .map(str::to_owned);
        let cause = match (status, error.code(), error.message()) {
            (_, Some(code), Some(message)) => format!("{code}: {message}"),
            (Some(status @ 300..), ..) => format!("S3 answered with status {status}"),
            _ => return Self::broken(&error),
        };
        Self { status, region, cause }
    }
}

impl Refusal {
    /// A failure to connect or to read.
    pub fn broken(error: &dyn std::error::Error) -> Self {
        let deepest = std::iter::successors(Some(error), |error| error.source()).last();
        Self { status: None, region: None, cause: deepest.unwrap_or(error).to_string() }
    }

    /// Whether the same request may be served later.
    fn may_pass(&self) -> bool {
        matches!(self.status, None | Some(429 | 500..))
    }
}

impl Bucket {
    pub async fn open(name: &str) -> Result<Self> {
        if name.is_empty() {
            bail!("an S3 source is s3://bucket/key-or-prefix");
        }
        Ok(Self { name: name.to_owned(), connection: client::connect(None).await? })
    }

    pub fn client(&self) -> &Client {
        &self.connection.client
    }

    pub fn url(&self, key: &str) -> String {
        format!("s3://{}/{key}", self.name)
    }

    pub fn endpoint(&self) -> &str {
        self.connection.endpoint.as_deref().unwrap_or("AWS")
    }

    /// Asks again in the bucket's own region, if S3 names another.
    pub async fn in_its_region<T>(
        &mut self,
        key: &str,
        ask: impl AsyncFn(&Self) -> Result<T, Refusal>,
    ) -> Result<T> {
        let mut answer = ask(self).await;
        if let Err(Refusal { region: Some(region), .. }) = &answer
            && self.client().config().region().is_none_or(|current| current.as_ref() != region)
        {
            self.connection = client::connect(Some(region.clone())).await?;
            answer = ask(self).await;
        }
        answer.map_err(|refusal| self.explain(key, &refusal))
    }

    /// The object at `key`, or else every object under `key/`, which may be none.
    pub async fn find(&mut self, key: &str, most: usize) -> Result<Vec<Object>> {
        let objects =
            self.in_its_region(key, async |bucket| bucket.head_or_list(key, most).await).await?;
        if objects.len() > most {
            return Err(bad_input!("{} has more than {most} objects", self.url(key))
                .advise("name a longer prefix"));
        }
        Ok(objects)
    }

    /// `prefix` is empty, or ends in a slash. A very long listing is cut short.
    pub async fn children(&mut self, prefix: &str) -> Result<Vec<String>> {
        let list = async |bucket: &Self| {
            let request = bucket.client().list_objects_v2().bucket(&bucket.name).prefix(prefix);
            let mut pages = request.delimiter("/").into_paginator().send();
            let mut names = Vec::new();
            while names.len() < MAX_OBJECTS
                && let Some(page) = pages.try_next().await?
            {
                let folders = page.common_prefixes().iter().filter_map(|folder| folder.prefix());
                let keys = folders.chain(page.contents().iter().filter_map(|object| object.key()));
                let found = keys.filter_map(|key| key.strip_prefix(prefix));
                names.extend(found.map(str::to_owned));
            }
            Ok(names)
        };
        self.in_its_region(prefix, list).await
    }

    async fn head_or_list(&self, key: &str, most: usize) -> Result<Vec<Object>, Refusal> {
        if key.is_empty() || key.ends_with('/') {
            return self.list(key, most).await;
        }
        let head = self.client().head_object().bucket(&self.name).key(key).send().await;
        // The slash keeps a/1 from matching a/10.
        let folder = format!("{key}/");
        match head.map_err(Refusal::from) {
            Ok(head) => {
                let size = head.content_length.unwrap_or(0).max(0) as u64;
                // Some tools mark a folder with an empty object.
                let below = if size == 0 { self.list(&folder, most).await? } else { Vec::new() };
                let object = Object { key: key.to_owned(), size, etag: head.e_tag };
                Ok(if below.is_empty() { vec![object] } else { below })
            }
            Err(Refusal { status: Some(404), .. }) => self.list(&folder, most).await,
            // A policy may allow the prefix and not the bare key.
            Err(denied @ Refusal { status: Some(403), .. }) => {
                let below = self.list(&folder, most).await?;
                if below.is_empty() { Err(denied) } else { Ok(below) }
            }
            Err(refusal) => Err(refusal),
        }
    }

    async fn list(&self, prefix: &str, most: usize) -> Result<Vec<Object>, Refusal> {
        let request = self.client().list_objects_v2().bucket(&self.name).prefix(prefix);
        let mut pages = request.into_paginator().send();
        let mut objects = Vec::new();
        while objects.len() <= most
            && let Some(page) = pages.try_next().await?
        {
            for listed in page.contents.unwrap_or_default() {
                let key = listed.key.filter(|key| key.starts_with(prefix) && !key.ends_with('/'));
                let size = listed.size.unwrap_or(0) as u64;
                objects.extend(key.map(|key| Object { key, size, etag: listed.e_tag }));
            }
        }
        // An empty object with others under its name is a folder marker.
        let keys: BTreeSet<_> = objects.iter().map(|object| object.key.clone()).collect();
        objects.retain(|object| {
            let folder = format!("{}/", object.key);
            let next = keys.range(folder.clone()..).next();
            object.size > 0 || !next.is_some_and(|next| next.starts_with(&folder))
        });
        Ok(objects)
    }

    pub fn explain_write(&self, key: &str, refusal: &Refusal) -> Error {
        let error = bad_input!("cannot write {}: {}", self.url(key), refusal.cause);
        match refusal.status {
            Some(401 | 403) => error.advise("the credentials need s3:PutObject"),
            _ if refusal.may_pass() => error.with_kind(Kind::Unavailable),
            _ => error,
        }
    }

    pub fn explain(&self, key: &str, refusal: &Refusal) -> Error {
        let error = bad_input!("cannot read {}: {}", self.url(key), refusal.cause);
        let error = if refusal.may_pass() { error.with_kind(Kind::Unavailable) } else { error };
        let has_bad_key = ["SignatureDoesNotMatch", "InvalidAccessKeyId"]
            .iter()
            .any(|code| refusal.cause.starts_with(code));
        match refusal.status {
            Some(401 | 403) if self.connection.lacks_credentials => {
                error.advise("no AWS credentials were found, so the request was anonymous")
            }
            _ if has_bad_key => error.advise("check the access key and its secret"),
            Some(401 | 403) => {
                error.advise("the credentials need s3:GetObject, and s3:ListBucket for a prefix; a bucket whose requester pays needs AWS_REQUEST_PAYER=requester")
            }
            None => error.advise(format!("check that {} can be reached", self.endpoint())),
            _ => error,
        }
    }
}
