//! The hash of a multipart form (RFC 7578), which is the same under any boundary.

use std::io::{self, ErrorKind, Read};

use http::HeaderMap;
use http::header::CONTENT_TYPE;
use memchr::memmem::Finder;
use twox_hash::XxHash3_128;

const BLOCK: u64 = 64 << 10;
/// A part's headers are held whole, to be sorted.
const MAX_HEADERS: usize = 32;
const MAX_LINE: usize = 16 << 10;

/// The boundary, if the request says that it is a form.
#[inline]
pub(super) fn boundary(headers: &HeaderMap) -> Option<String> {
    let text = headers.get(CONTENT_TYPE)?.as_bytes().trim_ascii();
    text.first().filter(|first| first.eq_ignore_ascii_case(&b'm'))?;
    // No boundary holds a semicolon or a quote (RFC 2046 §5.1.1).
    let mut parameters = str::from_utf8(text).ok()?.split(';').map(str::trim);
    parameters.next().filter(|kind| kind.eq_ignore_ascii_case("multipart/form-data"))?;
    let mut pairs = parameters.filter_map(|parameter| parameter.split_once('='));
    let (_, boundary) = pairs.find(|(name, _)| name.eq_ignore_ascii_case("boundary"))?;
    Some(boundary.trim_matches('"').into())
}

/// Hashes each part's headers and content, in order. `None` if `body` is not a well-formed form.
pub(super) fn hash(body: impl Read, boundary: &str) -> io::Result<Option<u128>> {
    // The first delimiter needs no line break before it.
    let mut form = Form { body, buffer: b"\r\n".into(), at: 0 };
    match form.hash(&Finder::new(&format!("\r\n--{boundary}"))) {
        Err(error) if error.kind() == MALFORMED => Ok(None),
        result => result.map(Some),
    }
}

const MALFORMED: ErrorKind = ErrorKind::InvalidData;

/// A body that is read a block at a time. `buffer[at..]` has not been parsed yet.
struct Form<R> {
    body: R,
    buffer: Vec<u8>,
    at: usize,
}

impl<R: Read> Form<R> {
    fn hash(&mut self, delimiter: &Finder<'_>) -> io::Result<u128> {
        let mut all = XxHash3_128::new();
        self.until(delimiter, |_preamble| {})?;
        while !self.is_closed()? {
            if !self.line()?.trim_ascii().is_empty() {
                return Err(MALFORMED.into());
            }
            let mut part = XxHash3_128::new();
            // No header holds a NUL, so two of them end the headers.
            for (name, value) in self.headers()? {
                [&name[..], b":", &value, b"\0"].iter().for_each(|piece| part.write(piece));
            }
            part.write(b"\0");
            self.until(delimiter, |content| part.write(content))?;
            all.write(&part.finish_128().to_le_bytes());
        }
        Ok(all.finish_128())
    }

    /// Whether the delimiter just read was the last.
    fn is_closed(&mut self) -> io::Result<bool> {
        while self.buffer.len() - self.at < 2 {
            self.refill()?;
        }
        Ok(self.buffer[self.at..].starts_with(b"--"))
    }

    /// A part's headers, sorted by their names in lower case.
    fn headers(&mut self) -> io::Result<Vec<(Vec<u8>, Vec<u8>)>> {
        let mut headers: Vec<(Vec<u8>, _)> = Vec::new();
        while let line @ [_, ..] = &self.line()?[..] {
            let is_sound = headers.len() < MAX_HEADERS && !line.contains(&0);
            let colon = memchr::memchr(b':', line).filter(|_| is_sound).ok_or(MALFORMED)?;
            headers
                .push((line[..colon].to_ascii_lowercase(), line[colon + 1..].trim_ascii().into()));
        }
        headers.sort_by(|(left, _), (right, _)| left.cmp(right));
        Ok(headers)
    }

    fn line(&mut self) -> io::Result<Vec<u8>> {
        let mut line = Vec::new();
        self.until(&Finder::new("\r\n"), |piece| {
            line.extend(piece.iter().take(MAX_LINE - line.len()));
        })?;
        if line.len() < MAX_LINE { Ok(line) } else { Err(MALFORMED.into()) }
    }

    /// Hands `take` all that comes before the next `marker`, and skips the marker.
    fn until(&mut self, marker: &Finder<'_>, mut take: impl FnMut(&[u8])) -> io::Result<()> {
        loop {
            let rest = &self.buffer[self.at..];
            if let Some(found) = marker.find(rest) {
                take(&rest[..found]);
                self.at += found + marker.needle().len();
                return Ok(());
            }
            // The end of the block may be the start of a marker.
            let clear = rest.len().saturating_sub(marker.needle().len());
            take(&rest[..clear]);
            self.at += clear;
            self.refill()?;
        }
    }

    fn refill(&mut self) -> io::Result<()> {
        self.buffer.drain(..std::mem::take(&mut self.at));
        match (&mut self.body).take(BLOCK).read_to_end(&mut self.buffer)? {
            0 => Err(MALFORMED.into()),
            _ => Ok(()),
        }
    }
}
