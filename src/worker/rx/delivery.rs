//! The second half of a batch: waiting frames go to the guest, as far as the budget allows, and the
//! rest where the budget says.

use std::time::Instant;

use super::delay::ReadTimes;
use super::guest::{Guest, OfferResult};
use super::waiting::Waiting;
use crate::packet::Offloads;
use crate::rate_limit::Traffic;
use crate::rx_policy::{Budget, OversizeRule, Shortage, Surplus};
use crate::stats::DropReason;

/// What came of offering frames to the guest.
#[derive(Clone, Copy, Debug, Default)]
pub struct Offered {
    /// The frames that were delivered, dropped or queued.
    pub handled: Traffic,
    /// The first waiting frame was delivered or dropped.
    pub head_moved: bool,
    /// The next one lacks buffers.
    pub shortage: Option<Shortage>,
}

pub fn deliver(
    waiting: &mut Waiting<'_>,
    guest: Option<&mut Guest<'_>>,
    in_ring: &mut ReadTimes,
    budget: Budget,
    now: Instant,
) -> Offered {
    let offloads = guest.as_deref().map_or(Offloads::all(), Guest::offloads);
    let mut queued = Traffic::default();
    // New frames pass the fair queue by only while it has nothing to put them in order with.
    if budget.surplus == Surplus::Queue && !waiting.fair_queue_is_idle() {
        queued += waiting.enqueue(offloads, now);
    }
    let mut offered =
        guest.map(|guest| offer(waiting, guest, in_ring, budget, now)).unwrap_or_default();
    match budget.surplus {
        Surplus::Hold => {}
        Surplus::Queue => queued += waiting.enqueue(offloads, now),
        Surplus::Discard(reason) => waiting.discard(reason),
    }
    offered.handled = offered.handled.max(queued);
    offered
}

fn offer(
    waiting: &mut Waiting<'_>,
    guest: &mut Guest<'_>,
    in_ring: &mut ReadTimes,
    budget: Budget,
    now: Instant,
) -> Offered {
    let (mut handled, mut shortage) = (Traffic::default(), None);
    if let Some(slots) = waiting.all_in_slots() {
        handled = guest.offer_singles(slots, budget);
        slots.pop_into(handled.frames, in_ring);
    }
    guest.prefetch((budget.frames - handled.frames).min(waiting.len()));
    let (offloads, managed) = (guest.offloads(), budget.surplus == Surplus::Queue);
    // The segments of a frame share its time, so they are noted together.
    let mut noted = guest.unpublished().frames;
    let mut note_delivered = |waiting: &mut Waiting<'_>, guest: &Guest<'_>| {
        let frames = guest.unpublished().frames;
        if frames > noted {
            in_ring.push(waiting.front_read_at().unwrap_or(now), frames - noted);
            noted = frames;
        }
    };
    while handled.frames < budget.frames && !guest.unpublished().reaches(budget.quota) {
        let Some(front) = waiting.front(offloads, managed, now) else { break };
        if front.segments_behind > 0 {
            guest.prefetch((1 + front.segments_behind).min(budget.frames - handled.frames));
        }
        let (len, is_last_part) = (front.frame.len(), front.segments_behind == 0);
        if guest.offer(front.frame) == OfferResult::Done {
            if is_last_part {
                note_delivered(waiting, guest);
            }
            waiting.pop_front();
        } else if let Surplus::Discard(reason) = budget.surplus {
            waiting.drop_front(reason);
        } else {
            shortage = shortage_of(guest, waiting, budget.oversize);
            if shortage.is_some() {
                break;
            }
            waiting.drop_front(DropReason::TooBig);
        }
        handled += Traffic::frame(len, 1);
    }
    note_delivered(waiting, guest);
    Offered { handled, head_moved: handled.frames > 0, shortage }
}

/// The first frame does not fit. Returns nothing if `rule` has it dropped.
fn shortage_of(
    guest: &mut Guest<'_>,
    waiting: &Waiting<'_>,
    rule: OversizeRule,
) -> Option<Shortage> {
    let room = guest.room();
    if room == 0 {
        return Some(Shortage::NoBuffer);
    }
    // A driver that has just got a frame may post more buffers, whatever it showed before.
    let rule = if guest.unpublished().frames == 0 { rule } else { OversizeRule::Keep };
    let drops = match rule {
        OversizeRule::Keep => false,
        OversizeRule::DropIfInTheWay => waiting.has_frame_of_at_most(room),
        OversizeRule::Drop => true,
    };
    if drops { None } else { Some(Shortage::TooFew(rule)) }
}
