//! A list of when counted units leave, in about three bytes for each request.

use bytes::{Buf, BufMut};
use smallvec::SmallVec;

/// Counts stop here, where Redis's doubles can still add two of them exactly. Times stop at twice this.
pub(super) const MAX_NUMBER: u64 = 1 << 52;

/// The most bytes that one hit takes.
const MAX_RECORD: usize = 16;

/// Units that leave together.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Hit {
    pub(super) leaves: u64,
    pub(super) units: u64,
}

/// Hits in the order in which they leave. None has zero units.
///
/// `span` is how many seconds before it leaves the newest hit was counted, or zero if not known.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) enum Log {
    #[default]
    Empty,
    One {
        hit: Hit,
        span: u32,
    },
    Many(Box<Queue>),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Queue {
    /// For each hit but the newest: its units unless they are 1, and the gap to the next hit. Both
    /// are LEB128 numbers, and a number's lowest bit is set if it is units.
    records: SmallVec<u8, 16>,
    /// The records before this have left. They are dropped many at a time, so that most requests
    /// change only a few stored bytes, which is all that PostgreSQL then writes to its log.
    start: usize,
    /// When the hit of the very first record leaves, or left.
    origin: u64,
    oldest: u64,
    newest: Hit,
    used: u64,
    len: u32,
    span: u32,
}

impl Log {
    #[inline]
    pub(super) fn len(&self) -> usize {
        match self {
            Self::Empty => 0,
            Self::One { .. } => 1,
            Self::Many(queue) => queue.len as usize,
        }
    }

    #[inline]
    pub(super) fn used(&self) -> u64 {
        match self {
            Self::Empty => 0,
            Self::One { hit, .. } => hit.units,
            Self::Many(queue) => queue.used,
        }
    }

    /// When the newest hit leaves, or zero, and the span.
    #[inline]
    pub(super) fn newest(&self) -> (u64, u32) {
        match self {
            Self::Empty => (0, 0),
            Self::One { hit, span } => (hit.leaves, *span),
            Self::Many(queue) => (queue.newest.leaves, queue.span),
        }
    }

    #[inline]
    pub(super) fn set_span(&mut self, seconds: u32) {
        match self {
            Self::Empty => {}
            Self::One { span, .. } => *span = seconds,
            Self::Many(queue) => queue.span = seconds,
        }
    }

    pub(super) fn hits(&self) -> impl Iterator<Item = Hit> {
        let (mut records, mut leaves, newest) = match self {
            Self::Empty => (&[][..], 0, None),
            Self::One { hit, .. } => (&[][..], 0, Some(*hit)),
            Self::Many(queue) => (&queue.records[queue.start..], queue.oldest, Some(queue.newest)),
        };
        let older = std::iter::from_fn(move || {
            let (units, gap) = read_record(&mut records)?;
            leaves += gap;
            Some(Hit { leaves: leaves - gap, units })
        });
        older.chain(newest)
    }

    /// When at least `units` will have left.
    #[inline]
    pub(super) fn freed(&self, units: u64) -> u64 {
        match self {
            Self::Many(queue) if units == 1 => queue.oldest,
            Self::Many(queue) if units < queue.used => {
                let mut gone = 0;
                let enough = self.hits().find(|hit| {
                    gone += hit.units;
                    gone >= units
                });
                enough.unwrap_or(queue.newest).leaves
            }
            _ => self.newest().0,
        }
    }

    #[inline]
    pub(super) fn heap_size(&self) -> usize {
        let Self::Many(queue) = self else { return 0 };
        size_of::<Queue>() + if queue.records.spilled() { queue.records.capacity() } else { 0 }
    }

    /// Whether another hit fits without taking more memory.
    pub(super) fn has_room(&self) -> bool {
        match self {
            Self::Empty => true,
            Self::One { .. } => false,
            Self::Many(queue) => {
                queue.records.len() - queue.start + MAX_RECORD <= queue.records.capacity()
            }
        }
    }

    #[inline]
    pub(super) fn expire(&mut self, now: u64) {
        match self {
            Self::Many(queue) if queue.newest.leaves > now => queue.expire(now),
            Self::One { hit, .. } if hit.leaves > now => {}
            _ => *self = Self::Empty,
        }
    }

    /// Drops the records of the hits that have left. They count again when the log is read back,
    /// until it next expires.
    pub(super) fn compact(&mut self) {
        if let Self::Many(queue) = self {
            queue.make_room(0);
        }
    }

    /// Adds `hit`, and returns when it leaves: with the newest, if that is later.
    #[inline(always)]
    pub(super) fn push(&mut self, hit: Hit) -> u64 {
        match self {
            Self::Empty => *self = Self::One { hit, span: 0 },
            Self::One { hit: newest, .. } if hit.leaves <= newest.leaves => {
                newest.units += hit.units
            }
            Self::Many(queue) if hit.leaves <= queue.newest.leaves => {
                queue.newest.units += hit.units;
                queue.used += hit.units;
            }
            &mut Self::One { hit: first, span } => {
                *self = Self::Many(Queue::pair(first, hit, span))
            }
            Self::Many(queue) => queue.push(hit),
        }
        self.newest().0
    }

    /// Makes one hit of `hit` and the newest, and returns when it leaves: at the later of the two.
    pub(super) fn join_newest(&mut self, hit: Hit) -> u64 {
        let newest = if hit.leaves > self.newest().0 { self.pop() } else { None };
        self.push(Hit { units: hit.units + newest.map_or(0, |newest| newest.units), ..hit })
    }

    fn pop(&mut self) -> Option<Hit> {
        match self {
            Self::Many(queue) if queue.len > 1 => Some(queue.pop()),
            _ => std::mem::take(self).hits().next(),
        }
    }

    /// Lets nothing leave later than `latest`.
    #[cold]
    pub(super) fn shorten(&mut self, latest: u64) {
        let mut units = 0;
        while self.newest().0 > latest {
            units += self.pop().map_or(0, |hit| hit.units);
        }
        self.push(Hit { leaves: latest, units });
    }

    /// Takes up to `units` from the hit that leaves at `stamp`.
    pub(super) fn refund(&mut self, units: u64, stamp: u64) {
        if stamp < self.freed(1) {
            return;
        }
        // Reading a record costs an eighth of taking it off the end and putting it back.
        if let Self::Many(queue) = self
            && stamp < queue.newest.leaves - (queue.newest.leaves - queue.oldest) / 8
        {
            return queue.refund_older(units, stamp);
        }
        let (span, mut later) = (self.newest().1, SmallVec::<Hit, 8>::new());
        while self.newest().0 > stamp {
            later.extend(self.pop());
        }
        if self.newest().0 == stamp {
            self.take_from_newest(units);
        }
        later.into_iter().rev().for_each(|hit| _ = self.push(hit));
        self.set_span(span);
    }

    /// Takes up to `units` from the newest hits.
    pub(super) fn forgive(&mut self, mut units: u64) {
        let span = self.newest().1;
        while units > 0 && self.len() > 0 {
            units -= self.take_from_newest(units);
        }
        self.set_span(span);
    }

    fn take_from_newest(&mut self, units: u64) -> u64 {
        let hit = self.pop().unwrap_or_default();
        if hit.units > units {
            self.push(Hit { units: hit.units - units, ..hit });
        }
        hit.units.min(units)
    }

    /// Writes nothing if empty. Otherwise: the span, the origin, the records, and the newest units.
    pub(super) fn write(&self, bytes: &mut Vec<u8>) {
        let (origin, records, newest) = match self {
            Self::Empty => return,
            Self::One { hit, .. } => (hit.leaves, &[][..], hit),
            Self::Many(queue) => (queue.origin, &queue.records[..], &queue.newest),
        };
        bytes.put_u32(self.newest().1);
        bytes.put_u64(origin);
        bytes.put_slice(records);
        write_record(newest.units, 0, |byte| bytes.push(byte));
    }

    /// Reads [`write`](Self::write), and any zeros after it.
    pub(super) fn read(mut bytes: &[u8]) -> Option<Self> {
        if bytes.is_empty() {
            return Some(Self::Empty);
        }
        let (span, origin) = (bytes.try_get_u32().ok()?, bytes.try_get_u64().ok()?);
        let (records, mut queue) = (bytes, Queue::new(Hit { leaves: origin, units: 0 }, span));
        loop {
            let end = records.len() - bytes.len();
            let (units, gap) = read_record(&mut bytes)?;
            queue.used = queue.used.saturating_add(units);
            queue.newest = Hit { leaves: queue.newest.leaves.saturating_add(gap), units };
            if gap == 0 {
                queue.records.extend_from_slice_copy(&records[..end]);
                queue.records.reserve_exact(if end > 0 { 4 * MAX_RECORD } else { 0 });
                break;
            }
            queue.len = queue.len.checked_add(1)?;
        }
        // Records that have left still add to `used` here.
        let is_sound = origin > 0 && queue.newest.leaves <= MAX_NUMBER * 2 && queue.used < 1 << 63;
        (is_sound && bytes.iter().all(|byte| *byte == 0)).then(|| match queue.len {
            1 => Self::One { hit: queue.newest, span },
            _ => Self::Many(Box::new(queue)),
        })
    }
}

impl Queue {
    fn new(hit: Hit, span: u32) -> Self {
        let (records, oldest) = (SmallVec::new(), hit.leaves);
        Self {
            records,
            start: 0,
            origin: oldest,
            oldest,
            newest: hit,
            used: hit.units,
            len: 1,
            span,
        }
    }

    #[inline(never)]
    fn pair(first: Hit, second: Hit, span: u32) -> Box<Self> {
        let mut queue = Box::new(Self::new(first, span));
        queue.push(second);
        queue
    }

    /// The newest hit must not have left.
    #[inline]
    fn expire(&mut self, now: u64) {
        while self.oldest <= now {
            let mut rest = &self.records[self.start..];
            let Some((units, gap)) = read_record(&mut rest) else { return };
            self.start = self.records.len() - rest.len();
            (self.oldest, self.used, self.len) =
                (self.oldest + gap, self.used - units, self.len - 1);
        }
    }

    #[inline]
    fn push(&mut self, hit: Hit) {
        let (mut record, mut size) = ([0; MAX_RECORD + 4], 0);
        write_record(self.newest.units, hit.leaves - self.newest.leaves, |byte| {
            record[size] = byte;
            size += 1;
        });
        if self.start > self.records.len() / 16
            || self.records.len() + size > self.records.capacity()
        {
            self.make_room(size);
        }
        record[..size].iter().for_each(|byte| self.records.push(*byte));
        (self.newest, self.used, self.len) = (hit, self.used + hit.units, self.len + 1);
    }

    fn make_room(&mut self, size: usize) {
        let len = self.records.len() - self.start;
        self.records.copy_within(self.start.., 0);
        self.records.truncate(len);
        (self.start, self.origin) = (0, self.oldest);
        if len + size > self.records.capacity() {
            // Doubling would waste up to half of a long log.
            self.records.reserve_exact(len / 8 + 3 * MAX_RECORD);
        }
    }

    /// Takes up to `units` from the hit that leaves at `stamp`, which is before the newest.
    fn refund_older(&mut self, units: u64, stamp: u64) {
        let (mut rest, mut leaves, mut previous) = (&self.records[self.start..], self.oldest, None);
        let offset = |rest: &[u8]| self.records.len() - rest.len();
        while leaves < stamp {
            let at = offset(rest);
            let Some((units, gap)) = read_record(&mut rest) else { return };
            (previous, leaves) = (Some((at, units, gap)), leaves + gap);
        }
        let at = offset(rest);
        let Some((held, gap)) = read_record(&mut rest).filter(|_| leaves == stamp) else { return };
        let (end, left) = (offset(rest), held.saturating_sub(units));
        (self.used, self.len) = (self.used - (held - left), self.len - u32::from(left == 0));
        // A hit with nothing left goes, and its gap joins the one before.
        let (at, units, gap) = match previous {
            _ if left > 0 => (at, left, gap),
            Some((at, units, before)) => (at, units, before + gap),
            None => {
                (self.start, self.oldest) = (end, self.oldest + gap);
                return self.make_room(0);
            }
        };
        let mut record = SmallVec::<u8, MAX_RECORD>::new();
        write_record(units, gap, |byte| record.push(byte));
        self.records.splice(at..end, record);
    }

    /// There must be an older hit.
    fn pop(&mut self) -> Hit {
        // A number begins after the last byte of the one before, whose high bit is clear.
        let number_before = |end: usize| {
            let earlier = &self.records[..end - 1];
            earlier.iter().rposition(|byte| *byte < 0x80).map_or(0, |last| last + 1)
        };
        let gap_at = number_before(self.records.len());
        let units_at = (gap_at > self.start).then(|| number_before(gap_at));
        let at = units_at.filter(|at| self.records[*at] & 1 == 1).unwrap_or(gap_at);
        let ((units, gap), hit) =
            (read_record(&mut &self.records[at..]).unwrap_or_default(), self.newest);
        self.records.truncate(at);
        self.newest = Hit { leaves: hit.leaves - gap, units };
        (self.used, self.len) = (self.used - hit.units, self.len - 1);
        hit
    }
}

#[inline]
fn write_record(units: u64, gap: u64, mut put: impl FnMut(u8)) {
    let mut write_number = |mut number: u64| {
        while number >= 0x80 {
            put(number as u8 | 0x80);
            number >>= 7;
        }
        put(number as u8);
    };
    if units != 1 {
        write_number(units << 1 | 1);
    }
    write_number(gap << 1);
}

/// A hit's units, and the gap to the next.
#[inline]
fn read_record(bytes: &mut &[u8]) -> Option<(u64, u64)> {
    let mut read_number = || {
        let mut number = 0;
        for shift in [0, 7, 14, 21, 28, 35, 42, 49] {
            let byte = *bytes.split_off_first()?;
            number |= u64::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return Some(number);
            }
        }
        None
    };
    match read_number()? {
        gap if gap & 1 == 0 => Some((1, gap >> 1)),
        units => {
            let gap = read_number().filter(|gap| gap & 1 == 0)?;
            (units > 1).then_some((units >> 1, gap >> 1))
        }
    }
}
