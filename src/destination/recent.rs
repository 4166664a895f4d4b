//! A map that forgets what has not been used lately.

use hashbrown::HashTable;

/// How many entries that are not in use survive a sweep. The map grows to twice that between sweeps.
pub(super) const KEPT: usize = 2048;

/// What would be lost if an entry were forgotten.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Use {
    Idle,
    /// A request might go that should wait.
    Holding,
    /// A call is under way, so the entry must stay.
    Active,
}

/// Keys must be hashes already. The values lie in one vector, so that a new one allocates nothing.
#[derive(Debug)]
pub(super) struct Recent<T> {
    entries: Vec<Entry<T>>,
    /// Each key's place among the entries.
    places: HashTable<(u64, usize)>,
    uses: u64,
    /// Twice what the last sweep kept, so that sweeping takes constant time a call.
    sweep_at: usize,
}

#[derive(Debug)]
struct Entry<T> {
    key: u64,
    last_use: u64,
    value: T,
}

impl<T> Default for Recent<T> {
    fn default() -> Self {
        Self { entries: Vec::new(), places: HashTable::new(), uses: 0, sweep_at: 2 * KEPT }
    }
}

impl<T> Recent<T> {
    #[inline]
    pub(super) fn get_or_insert(
        &mut self,
        key: u64,
        new: impl FnOnce() -> T,
        usage: impl Fn(&T) -> Use,
    ) -> &mut T {
        let known = self.places.find(key, |(it, _)| *it == key).map(|(_, place)| *place);
        let place = known.unwrap_or_else(|| self.insert(key, new, usage));
        self.uses += 1;
        let entry = &mut self.entries[place];
        entry.last_use = self.uses;
        &mut entry.value
    }

    pub(super) fn values(&self) -> impl Iterator<Item = &T> {
        self.entries.iter().map(|entry| &entry.value)
    }

    #[inline(never)]
    fn insert(&mut self, key: u64, new: impl FnOnce() -> T, usage: impl Fn(&T) -> Use) -> usize {
        if self.entries.len() >= self.sweep_at {
            self.sweep(usage);
        }
        let place = self.entries.len();
        // Most maps never get a second entry.
        self.entries.reserve_exact(usize::from(place == 0));
        self.entries.push(Entry { key, last_use: 0, value: new() });
        self.places.insert_unique(key, (key, place), |(key, _)| *key);
        place
    }

    /// Keeps the entries in use, then those that hold requests back, then the most recent.
    fn sweep(&mut self, usage: impl Fn(&T) -> Use) {
        let ranks: Vec<_> = self.entries.iter().map(|it| (usage(&it.value), it.last_use)).collect();
        let mut unused: Vec<_> = ranks.iter().filter(|(usage, _)| *usage != Use::Active).collect();
        if let Some(last) = unused.len().checked_sub(KEPT + 1) {
            let (highest_dropped, mut ranks) = (*unused.select_nth_unstable(last).1, ranks.iter());
            self.entries.retain(|_| ranks.next() > Some(highest_dropped));
        }
        self.sweep_at = 2 * self.entries.len();
        self.entries.shrink_to(self.sweep_at);
        self.places = HashTable::with_capacity(self.sweep_at);
        for (place, Entry { key, .. }) in self.entries.iter().enumerate() {
            self.places.insert_unique(*key, (*key, place), |(key, _)| *key);
        }
    }
}
