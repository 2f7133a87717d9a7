//! Which batches `--coalesce auto` tries to merge: those of a backlog, for as long as that pays.

/// With fewer frames in the guest's TX ring, the worker keeps up, and merging would gain no rate.
const BACKLOG: usize = 16;
/// After a try in vain, this many batches at most pass untried. A try costs about a fifth more than
/// sending, so those that fail add under a tenth of a percent.
const LONGEST_PAUSE: u16 = 255;

#[derive(Clone, Copy, Debug, Default)]
pub struct Trigger {
    /// The batches that pass untried after the last try, and how many of those are left.
    pause: u16,
    pause_left: u16,
}

impl Trigger {
    /// Whether to try the next batch, when the ring has so many `frames`.
    pub fn fires(&mut self, frames: usize) -> bool {
        if frames < BACKLOG {
            return false;
        }
        if self.pause_left > 0 {
            self.pause_left -= 1;
            return false;
        }
        true
    }

    /// A try has spared so many of its `frames` a write. It has paid if that is a quarter of them.
    pub fn on_tried(&mut self, frames: usize, spared: usize) {
        self.pause = if 4 * spared >= frames { 0 } else { LONGEST_PAUSE.min(2 * self.pause + 1) };
        self.pause_left = self.pause;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The numbers of the batches that are tried.
    fn tries(trigger: &mut Trigger, frames: usize, spared: usize) -> Vec<usize> {
        let mut tried = Vec::new();
        for batch in 0..600 {
            if trigger.fires(frames) {
                trigger.on_tried(frames, spared);
                tried.push(batch);
            }
        }
        tried
    }

    #[test]
    fn tries_get_rare_while_they_fail_and_resume_with_the_first_that_pays() {
        let trigger = &mut Trigger::default();
        assert_eq!(tries(trigger, BACKLOG - 1, BACKLOG - 2), [0; 0]);
        assert_eq!(tries(trigger, 64, 15), [0, 2, 6, 14, 30, 62, 126, 254, 510]);
        assert_eq!(tries(trigger, 64, 16), Vec::from_iter(166..600));
    }
}
