use std::collections::BTreeMap;
use std::io::Read;
use std::sync::Arc;

use bytes::BytesMut;
use http::header::{CONTENT_ENCODING, CONTENT_TYPE};
use serde_json::value::RawValue;
use smallvec::SmallVec;
use twox_hash::XxHash3_128;

use super::form;
use super::keys::Keys;
use super::spool::Spool;
use crate::debug::opaque_debug;
use crate::head::Head;
use crate::refusal::Reason;
use crate::store::{Id, Progress, Record};
use crate::wire;
use crate::wire::saved::PathMark;

/// What makes a repeated key's request the same as the first. Method and path always count.
///
/// ```
/// use tower_steady::KeyPolicy;
/// use tower_steady::idempotency::server::Fingerprint;
///
/// let policy = KeyPolicy::optional().fingerprint(Fingerprint::json());
/// ```
#[derive(Clone)]
pub struct Fingerprint(Kind);

#[derive(Clone)]
enum Kind {
    Exact,
    Json,
    Custom(Arc<CustomFn>),
}

type CustomFn = dyn Fn(Head<'_>, &[u8]) -> u128 + Send + Sync;

opaque_debug!(Fingerprint);

/// Each level of JSON is read again, so anything deeper is compared byte for byte.
const MAX_DEPTH: usize = 16;

impl Fingerprint {
    /// The query, the content type and encoding, and the body's bytes.
    ///
    /// The order of differently named parameters and the spelling of escapes make no difference. A
    /// `multipart/form-data` body is compared by its parts, so its boundary makes none either.
    pub fn exact() -> Self {
        Self(Kind::Exact)
    }

    /// Like [`exact`](Self::exact), but in a JSON body the order of fields, white space and the
    /// escapes in strings make no difference, to a depth of 16. Numbers are compared as written.
    pub fn json() -> Self {
        Self(Kind::Json)
    }

    /// Compares whatever `essence` makes of the request and its body.
    pub fn from_fn<T: AsRef<[u8]>>(
        essence: impl Fn(Head<'_>, &[u8]) -> T + Send + Sync + 'static,
    ) -> Self {
        Self(Kind::Custom(Arc::new(move |request, body| {
            XxHash3_128::oneshot(essence(request, body).as_ref())
        })))
    }

    #[inline]
    pub(super) fn needs_whole_body(&self) -> bool {
        !matches!(self.0, Kind::Exact)
    }

    /// A fast hash will do, as a request is only ever compared with one from the same caller.
    #[inline]
    pub(crate) fn of(&self, request: &Head<'_>, body: &[u8]) -> Identity {
        let whole = || XxHash3_128::oneshot(body);
        let bytes = match &self.0 {
            Kind::Exact => whole(),
            Kind::Json => serde_json::from_slice(body)
                .ok()
                .and_then(|value| json(value, 0, &mut Parts(&mut BytesMut::new())))
                .unwrap_or_else(whole),
            Kind::Custom(essence) => {
                return Identity::new(request, None, essence(*request, body));
            }
        };
        let form = form::boundary(request.headers).and_then(|it| form::hash(body, &it).ok()?);
        Identity::exact(request, bytes, form)
    }

    /// Like [`of`](Self::of), for a body that is partly on disk.
    pub(super) async fn of_spooled(
        &self,
        keys: &Keys,
        request: &http::request::Parts,
        spool: &mut Spool,
    ) -> Result<Identity, Reason> {
        if self.needs_whole_body() {
            let (body, _room) = spool.load(keys).await?;
            return Ok(self.of(&request.into(), &body));
        }
        let (boundary, mut body, again) =
            (form::boundary(&request.headers), spool.reader(), spool.reader());
        let hash = move || {
            let (mut hasher, mut block) = (XxHash3_128::new(), vec![0; 256 << 10]);
            while let read @ 1.. = body.read(&mut block)? {
                hasher.write(&block[..read]);
            }
            let form = boundary.map(|boundary| form::hash(again, &boundary)).transpose()?;
            Ok((hasher.finish_128(), form.flatten()))
        };
        let (bytes, form) = keys
            .budget
            .files
            .scans
            .clone()
            .run(hash)
            .await
            .map_err(|error| keys.disk_failed(&error))?;
        Ok(Identity::exact(&request.into(), bytes, form))
    }
}

/// The fingerprint of one request.
#[derive(Clone, Copy)]
pub(crate) struct Identity {
    pub(crate) id: Id,
    /// What version 0.1 stored, which took a form as plain bytes. The second is from a build with
    /// the feature `axum`, which counted a nested router's prefix.
    earlier: [Id; 2],
    pub(super) path: Option<PathMark>,
}

impl Identity {
    #[inline]
    fn new(request: &Head<'_>, content_type: Option<&[u8]>, body: u128) -> Self {
        let (path, original) = (request.uri.path(), request.original_path());
        let at = |path| with_head(request, path, content_type, body);
        let id = at(path);
        let nested = original.filter(|original| *original != path).map_or(id, at);
        Self { id, earlier: [id, nested], path: original.map(PathMark::of) }
    }

    #[inline]
    fn exact(request: &Head<'_>, bytes: u128, form: Option<u128>) -> Self {
        let content_type = request.headers.get(CONTENT_TYPE).map_or(&[][..], |it| it.as_bytes());
        let plain = Self::new(request, Some(content_type), bytes);
        // No header holds a line break, so no other request can pose as a form.
        let of_form = |form| with_head(request, request.uri.path(), Some(b"form\n"), form);
        Self { id: form.map_or(plain.id, of_form), ..plain }
    }

    /// Whether `record` was made by the same request.
    pub(super) fn matches(&self, record: &Record) -> bool {
        let is_elsewhere = match &record.progress {
            Progress::Done(Some(saved)) => {
                self.path.zip(saved.path()).is_some_and(|(ours, its)| ours != its)
            }
            _ => false,
        };
        !is_elsewhere
            && (record.fingerprint == self.id || self.earlier.contains(&record.fingerprint))
    }
}

/// Adds the method and `path` to the hash of a body, and with a `content_type` the rest of its description.
#[inline]
fn with_head(request: &Head<'_>, path: &str, content_type: Option<&[u8]>, body: u128) -> Id {
    let all = wire::scratch(|buffer| {
        let mut parts = Parts(buffer);
        parts.add(request.method.as_str().as_bytes());
        parts.add(path.as_bytes());
        if let Some(content_type) = content_type {
            parts.add_description(request, content_type);
        }
        parts.add(&body.to_le_bytes());
    });
    // It is stored with its low byte first.
    Id(XxHash3_128::oneshot(&all).swap_bytes())
}

/// Strings of bytes, each after its length so that none can run into the next.
struct Parts<'a>(&'a mut BytesMut);

impl Parts<'_> {
    #[inline]
    fn add(&mut self, part: &[u8]) {
        self.0.extend_from_slice(&(part.len() as u32).to_le_bytes());
        self.0.extend_from_slice(part);
    }

    fn add_description(&mut self, request: &Head<'_>, content_type: &[u8]) {
        let encoding = request.headers.get(CONTENT_ENCODING).map_or(&[][..], |it| it.as_bytes());
        for value in [content_type, encoding] {
            // Case, spaces and quotes mean nothing here, and no header value holds a NUL.
            let is_noise = |byte: &u8| matches!(byte, b' ' | b'\t' | b'"');
            if value
                .iter()
                .fold(true, |all, byte| all & !is_noise(byte) & !byte.is_ascii_uppercase())
            {
                self.0.extend_from_slice(value);
            } else {
                self.0.extend(
                    value.iter().filter(|byte| !is_noise(byte)).map(u8::to_ascii_lowercase),
                );
            }
            self.0.extend_from_slice(&[0]);
        }
        if request.uri.query().is_some() {
            let mut query: SmallVec<_, 8> = request.query().collect();
            query.sort_by(|(left, _), (right, _)| left.cmp(right));
            for (name, value) in &query {
                self.add(name);
                self.add(value);
            }
        }
    }

    /// Hashes and removes all from `start` on, so that nested values can share the buffer.
    fn take_hash(&mut self, start: usize) -> u128 {
        let hash = XxHash3_128::oneshot(&self.0[start..]);
        self.0.truncate(start);
        hash
    }
}

/// Works on raw values, since parsing would round two long numbers to the same float.
fn json(value: &RawValue, depth: usize, parts: &mut Parts<'_>) -> Option<u128> {
    let (text, start) = (value.get(), parts.0.len());
    parts.add(text.as_bytes().get(..1)?);
    match text.as_bytes()[0] {
        b'{' if depth < MAX_DEPTH => {
            for (name, value) in serde_json::from_str::<BTreeMap<String, &RawValue>>(text).ok()? {
                parts.add(name.as_bytes());
                let hash = json(value, depth + 1, parts)?;
                parts.add(&hash.to_le_bytes());
            }
        }
        b'[' if depth < MAX_DEPTH => {
            for value in serde_json::from_str::<Vec<&RawValue>>(text).ok()? {
                let hash = json(value, depth + 1, parts)?;
                parts.add(&hash.to_le_bytes());
            }
        }
        b'"' => parts.add(serde_json::from_str::<String>(text).ok()?.as_bytes()),
        _ => parts.add(text.as_bytes()),
    }
    Some(parts.take_hash(start))
}
