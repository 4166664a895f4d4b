//! gRPC over HTTP/2 and gRPC-Web, as far as headers and message boundaries go.

use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, BASE64_STANDARD_NO_PAD, Engine};
use bytes::Bytes;
use http::header::CONTENT_TYPE;
use http::{HeaderMap, HeaderName, HeaderValue, StatusCode};
use http_body::Frame;
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};

pub(crate) const STATUS: HeaderName = HeaderName::from_static("grpc-status");
pub(crate) const MESSAGE: HeaderName = HeaderName::from_static("grpc-message");
pub(crate) const DETAILS: HeaderName = HeaderName::from_static("grpc-status-details-bin");
pub(crate) const TIMEOUT: HeaderName = HeaderName::from_static("grpc-timeout");
pub(crate) const PUSHBACK: HeaderName = HeaderName::from_static("grpc-retry-pushback-ms");

pub(crate) const CANCELLED: u8 = 1;
pub(crate) const INVALID_ARGUMENT: u8 = 3;
pub(crate) const DEADLINE_EXCEEDED: u8 = 4;
pub(crate) const RESOURCE_EXHAUSTED: u8 = 8;
pub(crate) const FAILED_PRECONDITION: u8 = 9;
pub(crate) const ABORTED: u8 = 10;
pub(crate) const INTERNAL: u8 = 13;
pub(crate) const UNAVAILABLE: u8 = 14;
pub(crate) const UNAUTHENTICATED: u8 = 16;

/// Which gRPC a request speaks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
// A whole word, so that what holds it is copied in whole words.
#[repr(usize)]
pub(crate) enum Dialect {
    Native,
    Web,
    WebText,
}

impl Dialect {
    /// `None` for anything but gRPC.
    #[inline]
    pub(crate) fn of(headers: &HeaderMap) -> Option<Self> {
        fn strip<'a>(text: &'a [u8], prefix: &str) -> Option<&'a [u8]> {
            let (start, rest) = text.split_at_checked(prefix.len())?;
            start.eq_ignore_ascii_case(prefix.as_bytes()).then_some(rest)
        }
        // Most other types begin with `application/` too, and differ in the next letter.
        let text = headers.get(CONTENT_TYPE)?.as_bytes();
        text.get("application/".len()).filter(|next| next.eq_ignore_ascii_case(&b'g'))?;
        let rest = strip(text, "application/grpc")?;
        Some(match strip(rest, "-web") {
            None => Self::Native,
            Some(rest) if strip(rest, "-text").is_some() => Self::WebText,
            Some(_) => Self::Web,
        })
    }

    pub(crate) fn content_type(self) -> HeaderValue {
        HeaderValue::from_static(match self {
            Self::Native => "application/grpc",
            Self::Web => "application/grpc-web+proto",
            Self::WebText => "application/grpc-web-text+proto",
        })
    }
}

/// The `grpc-status` in headers or trailers. One that cannot be read is `UNKNOWN`.
pub(crate) fn status(headers: &HeaderMap) -> Option<u8> {
    headers.get(STATUS).map(|value| code(value.as_bytes()))
}

fn code(text: &[u8]) -> u8 {
    str::from_utf8(text.trim_ascii()).ok().and_then(|text| text.parse().ok()).unwrap_or(2)
}

/// The status in the last frame of a gRPC-Web response's `body`.
pub(crate) fn web_status(headers: &HeaderMap, body: &[u8]) -> Option<u8> {
    let mut stream = Stream::new(Dialect::of(headers).filter(|is| *is != Dialect::Native)?);
    stream.feed(body);
    stream.framing.web_trailers.split(|byte| *byte == b'\n').find_map(|line| {
        let (name, value) = line.split_at_checked("grpc-status:".len())?;
        name.eq_ignore_ascii_case(b"grpc-status:").then(|| code(value))
    })
}

/// The HTTP status that `google/rpc/code.proto` gives for a code.
pub(crate) fn http_status(code: u8) -> StatusCode {
    const BY_CODE: [u16; 17] =
        [200, 499, 500, 400, 504, 404, 409, 403, 429, 400, 409, 400, 501, 500, 503, 500, 401];
    let status =
        BY_CODE.get(usize::from(code)).and_then(|status| StatusCode::from_u16(*status).ok());
    status.unwrap_or(StatusCode::INTERNAL_SERVER_ERROR)
}

/// The `grpc-timeout`: at most eight digits and a unit. A malformed one is ignored.
pub(crate) fn timeout(headers: &HeaderMap) -> Option<Duration> {
    let (unit, digits) = headers.get(TIMEOUT)?.as_bytes().split_last()?;
    if digits.len() > 8 || !digits.iter().all(u8::is_ascii_digit) {
        return None;
    }
    let from = match unit {
        b'H' => Duration::from_hours,
        b'M' => Duration::from_mins,
        b'S' => Duration::from_secs,
        b'm' => Duration::from_millis,
        b'u' => Duration::from_micros,
        b'n' => Duration::from_nanos,
        _ => return None,
    };
    Some(from(str::from_utf8(digits).ok()?.parse().ok()?))
}

/// Writes a status, with the wait as pushback (gRFC A6) and as `google.rpc.RetryInfo`.
pub(crate) fn write_status(
    headers: &mut HeaderMap,
    code: u8,
    message: &str,
    wait: Option<Duration>,
) {
    const ESCAPED: &AsciiSet = &CONTROLS.add(b'%');
    headers.insert(STATUS, u16::from(code).into());
    if let Ok(message) = utf8_percent_encode(message, ESCAPED).to_string().try_into() {
        headers.insert(MESSAGE, message);
    }
    let Some(wait) = wait else { return };
    headers.insert(PUSHBACK, super::millis_up(wait).min(i32::MAX as u64).into());
    let delay = [integer(1, wait.as_secs()), integer(2, wait.subsec_nanos().into())].concat();
    let any = [nested(1, RETRY_INFO), nested(2, &nested(1, &delay))].concat();
    let status = [integer(1, code.into()), nested(2, message.as_bytes()), nested(3, &any)].concat();
    if let Ok(details) = BASE64_STANDARD_NO_PAD.encode(status).try_into() {
        headers.insert(DETAILS, details);
    }
}

const RETRY_INFO: &[u8] = b"type.googleapis.com/google.rpc.RetryInfo";

/// The delay of a `google.rpc.RetryInfo` among the details of a status.
pub(crate) fn retry_info(headers: &HeaderMap) -> Option<Duration> {
    let text = headers.get(DETAILS)?.to_str().ok()?.trim().trim_end_matches('=');
    let status = BASE64_STANDARD_NO_PAD.decode(text).ok()?;
    let is_retry_info = |any: &&[u8]| fields(any, 1).any(|(_, name)| name == RETRY_INFO);
    let any = fields(&status, 3).map(|(_, any)| any).find(is_retry_info)?;
    let (_, delay) = fields(fields(any, 2).last()?.1, 1).last()?;
    let [seconds, nanos] = [1, 2].map(|field| fields(delay, field).last().map_or(0, |is| is.0));
    // A negative number is written as a huge one.
    let is_valid = i64::try_from(seconds).is_ok() && nanos < 1_000_000_000;
    is_valid.then(|| Duration::new(seconds, nanos as u32))
}

/// Each value of a protobuf message's `field`, as a number and as bytes, up to the first damage.
fn fields(mut message: &[u8], field: u64) -> impl Iterator<Item = (u64, &[u8])> {
    fn varint(bytes: &mut &[u8]) -> Option<u64> {
        let digits = bytes.split_off(..=bytes.iter().take(10).position(|byte| *byte < 0x80)?)?;
        Some(digits.iter().rfold(0, |number, byte| number << 7 | u64::from(byte & 0x7f)))
    }
    let all = std::iter::from_fn(move || {
        let tag = varint(&mut message)?;
        let (number, length) = match tag & 7 {
            0 => (varint(&mut message)?, 0),
            1 => (0, 8),
            2 => (0, varint(&mut message)?.try_into().ok()?),
            5 => (0, 4),
            _ => return None,
        };
        Some((tag >> 3, (number, message.split_off(..length)?)))
    });
    all.filter_map(move |(number, value)| (number == field).then_some(value))
}

// Three fixed messages do not earn every user a protobuf dependency.
fn integer(field: u8, value: u64) -> Vec<u8> {
    tagged(field << 3, value)
}

fn nested(field: u8, bytes: &[u8]) -> Vec<u8> {
    [&tagged(field << 3 | 2, bytes.len() as u64), bytes].concat()
}

fn tagged(tag: u8, mut varint: u64) -> Vec<u8> {
    let mut bytes = vec![tag];
    while varint >= 0x80 {
        bytes.push(varint as u8 | 0x80);
        varint >>= 7;
    }
    bytes.push(varint as u8);
    bytes
}

/// The flag of the frame in which gRPC-Web sends its trailers, and how much of it is read.
const WEB_TRAILERS: u8 = 0x80;
const MAX_WEB_TRAILERS: usize = 1 << 20;

/// Follows the length prefixes of a stream of messages.
#[derive(Debug, Default)]
pub(crate) struct Framing {
    prefix: [u8; 5],
    prefix_len: usize,
    payload_left: usize,
    /// The payload of gRPC-Web's last frame.
    web_trailers: Vec<u8>,
}

impl Framing {
    pub(crate) fn feed(&mut self, mut data: &[u8]) {
        loop {
            let skipped = self.payload_left.min(data.len());
            self.payload_left -= skipped;
            if self.prefix[0] & WEB_TRAILERS != 0 {
                let room = MAX_WEB_TRAILERS - self.web_trailers.len();
                self.web_trailers.extend_from_slice(&data[..skipped.min(room)]);
            }
            let [byte, rest @ ..] = &data[skipped..] else { return };
            data = rest;
            self.prefix[self.prefix_len] = *byte;
            self.prefix_len = (self.prefix_len + 1) % self.prefix.len();
            if let (0, [_compressed, length @ ..]) = (self.prefix_len, self.prefix) {
                self.payload_left = u32::from_be_bytes(length) as usize;
            }
        }
    }

    pub(crate) fn is_between_messages(&self) -> bool {
        self.prefix_len == 0 && self.payload_left == 0
    }
}

/// Follows a response's body in any dialect.
#[derive(Debug)]
pub(crate) struct Stream {
    dialect: Dialect,
    framing: Framing,
    /// The start of a group of four base64 characters. Padding may follow any group.
    group: Vec<u8>,
}

impl Stream {
    pub(crate) fn new(dialect: Dialect) -> Self {
        Self { dialect, framing: Framing::default(), group: Vec::new() }
    }

    pub(crate) fn feed(&mut self, data: &[u8]) {
        if self.dialect != Dialect::WebText {
            return self.framing.feed(data);
        }
        for character in data {
            self.group.push(*character);
            if self.group.len() == 4 {
                let mut bytes = [0; 3];
                let len = BASE64_STANDARD.decode_slice(&self.group, &mut bytes).unwrap_or(0);
                self.framing.feed(&bytes[..len]);
                self.group.clear();
            }
        }
    }

    /// The frame that ends the body here with `trailers`. None can follow half a message.
    pub(crate) fn end(&self, trailers: HeaderMap) -> Option<Frame<Bytes>> {
        if !(self.framing.is_between_messages() && self.group.is_empty()) {
            return None;
        }
        if self.dialect == Dialect::Native {
            return Some(Frame::trailers(trailers));
        }
        let lines = trailers
            .iter()
            .flat_map(|(name, value)| [name.as_str().as_bytes(), b":", value.as_bytes(), b"\r\n"]);
        let lines = lines.collect::<Vec<&[u8]>>().concat();
        let frame = [&[WEB_TRAILERS][..], &(lines.len() as u32).to_be_bytes(), &lines].concat();
        Some(Frame::data(match self.dialect {
            Dialect::WebText => BASE64_STANDARD.encode(frame).into(),
            _ => frame.into(),
        }))
    }
}
