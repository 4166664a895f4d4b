//! How many calls a second to let through: cut when refusals cluster, and raised by successes.

use std::time::Duration;

/// A cut leaves this much of the rate that the server admitted, or less if a refusal stops every call.
const CUT: f64 = 0.975;
const CUT_AFTER_PAUSE: f64 = 0.91;

/// A cut leaves at least this much after a long run without refusals, and this much after any.
const GENTLE_FLOOR: f64 = 0.9;
const FLOOR: f64 = 0.3;

/// A few refusals say little, so the first of a run of cuts counts so many more attempts as admitted.
const BENEFIT_OF_DOUBT: f64 = 32.0;

/// A run of attempts with a smaller share of refusals was within the limit until near its end.
const CLEAN_SHARE: f64 = 0.03;

/// The rate grows by this much in the first cycle after a cut. After that its growth speeds up with
/// the square of the cycles, to find a limit that has risen.
const GROWTH: f64 = 0.06;

/// A cycle has so many calls at one call a second, and more by the fourth root of the rate. So a slow
/// process gains on a fast one. It also lasts so many round trips, and so many of the server's pauses.
const CYCLE_CALLS: f64 = 90.0;
const CYCLE_ROUND_TRIPS: f64 = 5.0;
const CYCLE_PAUSES: f64 = 15.0;

/// However fast the answers are, an unknown limit is neared no faster than this, in seconds.
const QUICKEST_DOUBLING: f64 = 0.2;

/// The first cut lands well under the limit, so growth goes on as if after so many cycles.
const HEAD_START: f64 = 4.0;

/// So many refusals, at under this share of a rate that the server has admitted, may be random errors.
const FUTILE_REFUSALS: f64 = 7.0;
const FUTILE_RATE: f64 = 0.85;

/// No larger share is put up with for good, as it may be other processes that cause the refusals.
const MOST_ERRORS: f64 = 0.1;

/// The bounds of any rate, and how far it falls while the server admits nothing at all.
const SLOWEST: f64 = 1.0 / 60.0;
const FASTEST: f64 = 1e7;
const PROBE_RATE: f64 = 0.25;

/// What became of the attempts since the last cut.
#[derive(Clone, Copy, Debug)]
pub(super) struct Sample {
    pub(super) attempts: f64,
    pub(super) refused: f64,
    pub(super) seconds: f64,
    /// The wait that the last refusal named.
    pub(super) pause: Duration,
    /// The refusals were 503s, which need not be a limit's.
    pub(super) may_be_errors: bool,
}

#[derive(Debug, Default)]
pub(super) struct Rate {
    pub(super) per_second: f64,
    /// Up to this rate, growth is as fast as answers allow.
    recovery: f64,
    /// The rate that went well before the current trouble; 0 if none did.
    proven: f64,
    /// Until the second cut: how many attempts before the first were served, in how many seconds.
    first_burst: Option<(f64, f64)>,
    /// How many cycles have passed since the cut.
    cycles: f64,
    /// The wait that the server names with a refusal.
    pause: Duration,
    is_shut_out: bool,
    slump: Slump,
    /// How often refusals were taken for random errors, and were not.
    false_hopes: i32,
    /// A small share of attempts that fail at any rate, and so are no reason to cut it.
    pub(super) errors: f64,
}

/// A run of cuts, none of which has stopped the refusals.
#[derive(Debug, Default)]
struct Slump {
    cuts: i32,
    /// The highest rate that the server has admitted in it.
    admitted: f64,
    /// What became of the attempts that went well under that rate.
    attempts: f64,
    refused: f64,
}

impl Rate {
    /// Starts from what the server admitted, over at least a `round` of seconds.
    pub(super) fn first(sample: Sample, served: f64, round: f64) -> Self {
        let per_second = ((sample.attempts - sample.refused) / sample.seconds.max(round)).max(1.0);
        let first_burst = Some((served, sample.seconds));
        Self {
            per_second,
            recovery: f64::INFINITY,
            first_burst,
            pause: sample.pause,
            ..Self::default()
        }
    }

    /// Counts a success of an attempt from before the latest cut. The first cut may have come before
    /// most of those were known.
    pub(super) fn count_earlier(&mut self, round: f64) {
        if let Some((served, seconds)) = &mut self.first_burst {
            *served += 1.0;
            self.per_second = self.per_second.max(*served / seconds.max(round));
        }
    }

    pub(super) fn interval(&self) -> Duration {
        Duration::from_secs_f64(1.0 / self.per_second)
    }

    /// Whether it grows as fast as it can until a limit shows.
    pub(super) fn is_searching(&self) -> bool {
        self.recovery.is_infinite()
    }

    /// Whether the server admitted nothing before the latest cut.
    pub(super) fn is_shut_out(&self) -> bool {
        self.is_shut_out
    }

    pub(super) fn cut(&mut self, sample: Sample) {
        let Sample { attempts, refused, seconds, pause, may_be_errors } = sample;
        let (before, was_recovering) = (self.per_second, self.per_second < self.recovery);
        (self.pause, self.is_shut_out, self.first_burst) = (pause, refused == attempts, None);
        if self.is_shut_out {
            // An outage, or the rest of a window. The earlier rate may well be right afterwards.
            self.recovery = self.recovery.max(self.proven.max(before) * CUT);
            self.per_second = (before * 0.6).max(before.min(PROBE_RATE));
            return;
        }
        let is_clean = refused < (CLEAN_SHARE + self.errors) * attempts;
        // A long run with fewer refusals shows that the errors have lessened.
        if self.errors * attempts > FUTILE_REFUSALS {
            self.errors = self.errors.min(self.errors.midpoint(refused / attempts));
        }
        if is_clean {
            self.slump = Slump::default();
        }
        let doubt =
            if was_recovering { 0.0 } else { BENEFIT_OF_DOUBT / 2f64.powi(self.slump.cuts) };
        let sent = (attempts / seconds).min(before);
        let margin = match () {
            () if !pause.is_zero() => CUT_AFTER_PAUSE,
            () if was_recovering => CUT,
            // Refusals that come before the rate has grown back are another process's doing.
            () => CUT.powf(self.cycles.min(1.0)),
        };
        let is_gentle = is_clean && !was_recovering;
        let floor = (before * if is_gentle { GENTLE_FLOOR } else { FLOOR }).max(SLOWEST);
        self.per_second = (sent * (1.0 - refused / (attempts + doubt)) * margin).max(floor);
        (self.recovery, self.proven) = (0.0, if is_gentle { self.per_second } else { 0.0 });
        self.cycles = if was_recovering && pause.is_zero() { HEAD_START } else { 0.0 };

        let slump = &mut self.slump;
        if before < (slump.admitted * FUTILE_RATE).max(1.0) {
            (slump.attempts, slump.refused) = (slump.attempts + attempts, slump.refused + refused);
            if may_be_errors && self.false_hopes == 0 {
                // Going slower still would only delay finding out.
                self.per_second = before;
            }
        } else if slump.cuts > 0 {
            // One of those may have had a token that was left over.
            slump.admitted = slump.admitted.max(sent * (1.0 - (refused + 1.0) / attempts));
        }
        slump.cuts = slump.cuts.saturating_add(1);
    }

    /// Has the rate return only to `per_second` once the server admits calls again.
    pub(super) fn return_to(&mut self, per_second: f64) {
        let per_second = per_second.max(SLOWEST);
        (self.recovery, self.proven, self.cycles) = (per_second, per_second, 0.0);
        self.per_second = self.per_second.min(per_second);
    }

    /// A limit does not refuse what it has just admitted, so such refusals may be random errors. A
    /// small share of them is put up with. After a large one the rate grows quickly again, and only a
    /// share above the one returned stops it.
    pub(super) fn suspect_noise(&mut self) -> Option<f64> {
        let Slump { attempts, refused, .. } = self.slump;
        let is_futile = refused >= FUTILE_REFUSALS * 4f64.powi(self.false_hopes);
        let share = (is_futile && refused < 0.75 * attempts).then_some(refused / attempts)?;
        let admitted = std::mem::take(&mut self.slump).admitted;
        self.errors = share.min(MOST_ERRORS);
        let is_large = share > 2.0 * MOST_ERRORS;
        self.recovery = if is_large { f64::INFINITY } else { admitted };
        is_large.then(|| share.sqrt())
    }

    /// Prepares a cut from what the server admitted while its refusals were taken for errors.
    pub(super) fn end_noise_trial(&mut self, sample: Sample, has_failed: bool) {
        self.false_hopes += i32::from(has_failed);
        self.per_second = self.per_second.min(sample.attempts / sample.seconds).max(SLOWEST);
        (self.recovery, self.slump.cuts) = (f64::INFINITY, 1);
    }

    /// Counts a success. Only one that the rate `had_delayed` shows that more would be of use.
    pub(super) fn raise(&mut self, had_delayed: bool, latency: f64) {
        let seconds = (CYCLE_ROUND_TRIPS * latency).max(CYCLE_PAUSES * self.pause.as_secs_f64());
        let calls = (CYCLE_CALLS * self.per_second.powf(0.25)).max(self.per_second * seconds);
        self.cycles += 1.0 / calls;
        if self.per_second < self.recovery {
            self.hurry(self.recovery, had_delayed, latency);
        } else if had_delayed {
            let growth = GROWTH * self.cycles.powi(2).max(1.0) / calls;
            self.hurry(self.per_second * (1.0 + growth), had_delayed, latency);
        }
    }

    /// Grows towards `goal`, at most doubling in the time that an answer takes.
    pub(super) fn hurry(&mut self, goal: f64, had_delayed: bool, latency: f64) {
        if had_delayed && self.per_second < goal {
            let is_returning = self.is_shut_out && self.per_second < goal / 4.0;
            let (most, doubling) =
                if is_returning { (1.0, latency) } else { (0.6, latency.max(QUICKEST_DOUBLING)) };
            let growth = (std::f64::consts::LN_2 / (self.per_second * doubling)).min(most);
            self.per_second = (self.per_second * (1.0 + growth)).min(goal).min(FASTEST);
        }
    }
}
