//! Pauses between attempts, with jitter at every length, so that a fleet does not come back as one.

use std::time::Duration;

const FIRST: Duration = Duration::from_millis(100);
/// Well under the 15 s after which a scheduler that has just started gives a host up.
const LONGEST: Duration = Duration::from_secs(5);

pub struct Backoff {
    pub within: Duration,
}

impl Default for Backoff {
    fn default() -> Self {
        Self { within: FIRST }
    }
}

impl Backoff {
    pub fn next_pause(&mut self) -> Duration {
        let pause = self.within.mul_f64(0.3 + 0.7 * fastrand::f64());
        self.within = (self.within * 2).min(LONGEST);
        pause
    }
}
