//! The life cycle of a ring, as a state machine without I/O. `docs/architecture.md` draws it.
//!
//! The vhost-user specification ("Ring states") has a ring started or stopped, and enabled or
//! disabled. Here a ring is started once it has all its parts, in whatever order they came. The
//! specification has no pause, but front ends make one by disabling every ring, and some reset the
//! device in the same way. That is [`State::Suspended`].
//!
//! Invariant: a ring's memory is touched only in `Running` and `Discarding`.

/// Where a ring is in its life.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum State {
    /// Not enabled yet, or disabled with the whole device. Frames wait for it. If that was a reset,
    /// its memory has another use by now.
    #[default]
    Suspended,
    /// Enabled, and it lacks a part. Frames wait for it.
    Waiting,
    /// Started and enabled.
    Running,
    /// Started, and disabled while the device runs. What the guest sends on it is discarded.
    Discarding,
    /// Disabled while the device runs, and not started since.
    Disabled,
}

/// What the front end's messages amount to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    /// It has got its last part.
    Start,
    /// It has lost a part, as by GET_VRING_BASE.
    Stop,
    Enable {
        started: bool,
    },
    Disable,
    /// It is disabled with the whole device.
    Suspend,
}

impl State {
    pub fn after(self, event: Event) -> Self {
        use {Event::*, State::*};
        match (self, event) {
            (_, Enable { started: true }) | (Waiting, Start) => Running,
            (_, Enable { started: false }) | (Running, Stop) => Waiting,
            (_, Suspend) => Suspended,
            (Running, Disable) | (Disabled, Start) => Discarding,
            (Suspended | Waiting, Disable) | (Discarding, Stop) => Disabled,
            (unchanged, Start | Stop | Disable) => unchanged,
        }
    }

    pub fn is_enabled(self) -> bool {
        matches!(self, Self::Waiting | Self::Running)
    }

    /// Whether it is disabled while the device runs.
    pub fn is_disabled(self) -> bool {
        matches!(self, Self::Discarding | Self::Disabled)
    }

    /// Whether its memory may be touched.
    pub fn is_processed(self) -> bool {
        matches!(self, Self::Running | Self::Discarding)
    }
}

#[cfg(test)]
mod tests {
    use itertools::Itertools;

    use super::*;

    /// What the front end does. Its last part comes and goes in turn.
    #[derive(Clone, Copy, Debug, PartialEq)]
    enum Step {
        StartOrStop,
        Enable,
        Disable,
        Suspend,
    }

    #[test]
    fn every_history_keeps_to_the_specification() {
        let steps = [Step::StartOrStop, Step::Enable, Step::Disable, Step::Suspend];
        for history in std::iter::repeat_n(steps, 8).multi_cartesian_product() {
            let (mut state, mut started, mut enabled) = (State::default(), false, false);
            // Since a suspension, the ring has been neither enabled nor started again.
            let mut maybe_reset = true;
            for step in &history {
                started ^= *step == Step::StartOrStop;
                let event = match step {
                    Step::StartOrStop if started => Event::Start,
                    Step::StartOrStop => Event::Stop,
                    Step::Enable => Event::Enable { started },
                    Step::Disable => Event::Disable,
                    Step::Suspend => Event::Suspend,
                };
                match event {
                    Event::Enable { .. } => (enabled, maybe_reset) = (true, false),
                    Event::Suspend => (enabled, maybe_reset) = (false, true),
                    Event::Disable => enabled = false,
                    Event::Start => maybe_reset = false,
                    Event::Stop => {}
                }
                state = state.after(event);
                assert_eq!(state == State::Running, started && enabled, "{history:?}");
                assert_eq!(state.is_enabled(), enabled, "{history:?}");
                assert!(!state.is_processed() || (started && !maybe_reset), "{history:?}");
            }
        }
    }
}
