//! Patterns compiled into a tree of path segments, so that a look-up does not grow with their number.

use std::borrow::Cow;
use std::collections::BTreeMap;

use percent_encoding::percent_decode_str;
use smallvec::SmallVec;

use super::Condition;
use super::pattern::{Pattern, Query};
use crate::head::Head;

/// The routes of `N` tables, searched in one walk. Each table's first match applies.
#[derive(Default)]
pub(crate) struct Index<const N: usize> {
    root: Node,
    /// A pattern with a query is in a tree for one of its parameters, by name and then by value.
    by_query: BTreeMap<Vec<u8>, BTreeMap<Vec<u8>, Node>>,
    entries: Vec<Entry>,
    /// Some pattern ends with a slash.
    has_trailing_slash: bool,
}

/// One look-up: the trees that its query leads to, and each table's earliest entry so far.
struct Search<'a, const N: usize> {
    index: &'a Index<N>,
    trees: SmallVec<&'a Node, 4>,
    first: [usize; N],
}

#[derive(Clone)]
pub(super) struct Entry {
    pub(super) pattern: Pattern,
    pub(super) conditions: Vec<Condition>,
    pub(super) is_exemption: bool,
    /// The route's position in its table.
    pub(super) route: usize,
    pub(super) table: usize,
}

/// Which of a table's routes a request matches, if any.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Match(pub(super) Option<usize>);

const NONE: usize = usize::MAX;

impl<const N: usize> Index<N> {
    pub(crate) fn merge(tables: [&Index<1>; N]) -> Self {
        let mut merged = Self::default();
        for (table, index) in tables.into_iter().enumerate() {
            index.entries.iter().for_each(|entry| merged.insert(Entry { table, ..entry.clone() }));
        }
        merged
    }

    pub(super) fn insert(&mut self, entry: Entry) {
        let Pattern { segments, query, .. } = &entry.pattern;
        self.has_trailing_slash |= matches!(&segments[..], [_, .., Some(last)] if last.is_empty());
        let size =
            |(name, value): &&(Vec<u8>, Vec<u8>)| Some(self.by_query.get(name)?.get(value)?.size);
        let tree = match query.iter().min_by_key(size).cloned() {
            Some((name, value)) => self.by_query.entry(name).or_default().entry(value).or_default(),
            None => &mut self.root,
        };
        tree.insert(&entry.pattern, self.entries.len());
        self.entries.push(entry);
    }

    #[inline(always)]
    pub(crate) fn find(&self, request: &Head<'_>) -> [Match; N] {
        if self.entries.is_empty() { [Match(None); N] } else { self.search(request) }
    }

    #[inline(never)]
    fn search(&self, request: &Head<'_>) -> [Match; N] {
        let query: Query<'_> =
            if self.by_query.is_empty() { Query::new() } else { request.query().collect() };
        let accepts = |entry: &Entry| {
            entry.pattern.accepts(request.method, &query)
                && entry.conditions.iter().all(|it| (it.holds)(*request))
        };
        let mut search = self.start(query.iter().map(|(name, value)| (&**name, &**value)));
        search.spellings(request.uri.path(), &accepts);
        // A table that has no route for this very path may have one for the path outside a nested router.
        let is_named = search.is_named();
        if is_named.contains(&false) && request.full_path().len() != request.uri.path().len() {
            search
                .spellings(request.full_path(), &|entry| !is_named[entry.table] && accepts(entry));
        }
        search.first.map(|at| Match(self.entries.get(at).map(|entry| entry.route)))
    }

    #[inline]
    fn start<'a>(&self, query: impl Iterator<Item = (&'a [u8], &'a [u8])>) -> Search<'_, N> {
        let mut trees: SmallVec<&Node, 4> = SmallVec::from([&self.root]);
        for (values, value) in
            query.filter_map(|(name, value)| Some((self.by_query.get(name)?, value)))
        {
            for tree in [value, &[]].into_iter().filter_map(|value| values.get(value)) {
                if !trees.iter().any(|other| std::ptr::eq(*other, tree)) {
                    trees.push(tree);
                }
            }
        }
        Search { index: self, trees, first: [NONE; N] }
    }

    /// Whether the routes before `route` already take every request that `pattern` matches.
    pub(super) fn hides(&self, pattern: &Pattern, route: usize) -> bool {
        // No literal segment is "{}", so it reaches only the earlier `{name}` and `{*rest}`.
        let probe = pattern.segments.iter().map(|segment| segment.as_deref().unwrap_or("{}"));
        let mut search = self.start(pattern.query.iter().map(|(name, value)| (&**name, &**value)));
        search.walk(probe, &|entry| {
            entry.route < route && entry.conditions.is_empty() && entry.pattern.covers(pattern)
        });
        search.first != [NONE; N]
    }
}

impl<const N: usize> Search<'_, N> {
    /// Which tables have found a route with a closed path.
    fn is_named(&self) -> [bool; N] {
        self.first.map(|at| self.index.entries.get(at).is_some_and(|it| !it.pattern.is_open))
    }

    /// Tries each way in which a router, a handler or a server further on may read `path`. Only the
    /// path as it is written can be exempt.
    fn spellings(&mut self, path: &str, accepts: &impl Fn(&Entry) -> bool) {
        let is_clean = |pair: &[u8]| !matches!(pair, [b'/', b'/' | b'.'] | [_, b'%']);
        if path.as_bytes().windows(2).all(is_clean) && !path.ends_with('/') {
            self.walk(segments(path), accepts);
            if self.index.has_trailing_slash {
                self.fallback(segments(path).chain([""]), accepts);
            }
            return;
        }
        let decoded: SmallVec<Cow<'_, str>, 8> =
            segments(path).map(|segment| percent_decode_str(segment).decode_utf8_lossy()).collect();
        let is_rule = |entry: &Entry| !entry.is_exemption && accepts(entry);
        let climbs = decoded.iter().any(|segment| segment.split('/').any(|part| part == ".."));
        let escapes = |it: &Entry| climbs && it.is_exemption && !it.pattern.segments.is_empty();
        self.walk(segments(path), &|entry| !escapes(entry) && accepts(entry));
        self.walk(decoded.iter().map(|segment| &**segment), &is_rule);
        self.walk(resolved(decoded.iter().map(|segment| &**segment)).into_iter(), &is_rule);
        // An escaped slash is part of its segment to a router, so it only counts for want of a match.
        let split = resolved(decoded.iter().flat_map(|segment| segment.split('/')));
        self.fallback(split.iter().copied(), accepts);
        self.fallback(split.iter().copied().chain([""]), accepts);
    }

    /// Searches the tables that have not yet found a route with a closed path.
    fn fallback<'a>(
        &mut self,
        path: impl Iterator<Item = &'a str> + Clone,
        accepts: &impl Fn(&Entry) -> bool,
    ) {
        let is_named = self.is_named();
        self.walk(path, &|it| !is_named[it.table] && !it.is_exemption && accepts(it));
    }

    /// Lowers each of `first` to its table's earliest accepted entry on `path`.
    fn walk<'a>(
        &mut self,
        path: impl Iterator<Item = &'a str> + Clone,
        accepts: &impl Fn(&Entry) -> bool,
    ) {
        let Self { index, trees, first } = self;
        for tree in trees {
            tree.visit(path.clone(), &mut |at| {
                let entry = &index.entries[at];
                if at < first[entry.table] && accepts(entry) {
                    first[entry.table] = at;
                }
            });
        }
    }
}

fn segments(path: &str) -> impl Iterator<Item = &str> + Clone {
    path.strip_prefix('/').unwrap_or(path).split('/')
}

/// Without empty segments, and with `.` and `..` resolved (RFC 3986 §5.2.4).
fn resolved<'a>(segments: impl Iterator<Item = &'a str>) -> SmallVec<&'a str, 8> {
    let mut kept = SmallVec::new();
    for segment in segments {
        match segment {
            "" | "." => {}
            ".." => _ = kept.pop(),
            _ => kept.push(segment),
        }
    }
    kept
}

#[derive(Default)]
struct Node {
    /// Sorted by segment.
    literals: Vec<(Box<str>, Node)>,
    parameter: Option<Box<Node>>,
    /// The entries whose path ends here, and those that let more follow.
    closed: Vec<usize>,
    open: Vec<usize>,
    /// At a root: how many entries the tree has.
    size: usize,
}

impl Node {
    fn insert(&mut self, pattern: &Pattern, entry: usize) {
        self.size += 1;
        let node = pattern.segments.iter().fold(self, |node, segment| {
            let Some(segment) = segment else { return node.parameter.get_or_insert_default() };
            let place = node.literal(segment).unwrap_or_else(|place| {
                node.literals.insert(place, (segment.clone(), Node::default()));
                place
            });
            &mut node.literals[place].1
        });
        if pattern.is_open { &mut node.open } else { &mut node.closed }.push(entry);
    }

    fn literal(&self, segment: &str) -> Result<usize, usize> {
        self.literals.binary_search_by(|(literal, _)| (**literal).cmp(segment))
    }

    /// Shows `found` each entry whose path matches.
    fn visit<'a>(
        &self,
        mut path: impl Iterator<Item = &'a str> + Clone,
        found: &mut impl FnMut(usize),
    ) {
        self.open.iter().copied().for_each(&mut *found);
        let Some(segment) = path.next() else { return self.closed.iter().copied().for_each(found) };
        if let Ok(place) = self.literal(segment) {
            self.literals[place].1.visit(path.clone(), found);
        }
        // As in axum, a trailing slash is not a parameter.
        if let Some(node) = &self.parameter
            && (!segment.is_empty() || path.clone().next().is_some())
        {
            node.visit(path, found);
        }
    }
}
