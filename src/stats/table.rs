//! A report for people: the path of a frame, from the qdisc to the guest.

use std::fmt::{self, Display, Formatter};
use std::time::Duration;

use super::counter::Counter;
use super::counters::{PairStats, QueueStats, StopReason};
use super::report::{
    ControlStats, DeviceStats, FilterStats, FrontEnd, LeaseStats, QdiscStats, RefusedAddress,
    Report,
};

const HEADINGS: [&str; 13] = [
    "queue",
    "frames",
    "trips",
    "bytes",
    "drops",
    "held",
    "batch",
    "kicks",
    "interrupts",
    "stops",
    "wakes",
    "stopped",
    "limit",
];

/// Displays totals, or rates per second if there is an earlier report.
pub struct Table<'a> {
    pub report: &'a Report,
    pub earlier: Option<&'a Report>,
    pub qdisc_wait: Option<Duration>,
}

/// A delay, in the unit that suits it.
pub(super) fn shown(delay: Option<Duration>) -> String {
    match delay.map(|delay| delay.as_secs_f64()) {
        None => "-".into(),
        Some(seconds @ ..1e-3) => format!("{:.0}us", seconds * 1e6),
        Some(seconds @ ..1.0) => format!("{:.1}ms", seconds * 1e3),
        Some(seconds) => format!("{seconds:.1}s"),
    }
}

/// Writes rows as columns, of which the first so many are flush `left`.
pub(super) fn columns(out: &mut Formatter<'_>, rows: &[Vec<String>], left: usize) -> fmt::Result {
    let cells = |column| rows.iter().filter_map(move |row: &Vec<String>| row.get(column));
    let widths = (0..).map_while(|column| cells(column).map(|cell| cell.chars().count()).max());
    let widths = Vec::from_iter(widths);
    for row in rows {
        let padded = row.iter().zip(&widths).enumerate().map(|(column, (cell, width))| {
            if column < left { format!("{cell:width$}") } else { format!("{cell:>width$}") }
        });
        writeln!(out, "{}", Vec::from_iter(padded).join("  ").trim_end())?;
    }
    Ok(())
}

impl Table<'_> {
    /// The growth of a counter since the earlier report, or since the start.
    fn growth(&self, counter: impl Fn(&Report) -> u64) -> u64 {
        counter(self.report).saturating_sub(self.earlier.map_or(0, counter))
    }

    fn seconds(&self) -> Option<f64> {
        self.earlier.map(|earlier| self.report.uptime_seconds - earlier.uptime_seconds)
    }

    fn amount(&self, growth: u64) -> String {
        match self.seconds() {
            Some(seconds) => format!("{:.0}/s", growth as f64 / seconds),
            None => growth.to_string(),
        }
    }

    fn time(&self, nanoseconds: u64) -> String {
        let time = nanoseconds as f64 / 1e9;
        match self.seconds() {
            Some(seconds) => format!("{:.0}%", (100.0 * time / seconds).min(100.0)),
            None => format!("{time:.3}s"),
        }
    }

    fn pair_growth(&self, pair: usize, counter: impl Fn(&PairStats) -> u64) -> u64 {
        self.growth(|report| report.pairs.get(pair).map_or(0, &counter))
    }

    fn row(&self, pair: usize, side: usize) -> Vec<String> {
        let stats = &self.report.pairs[pair];
        let (direction, queue) = stats.queues()[side];
        let growth = |counter: fn(&QueueStats) -> u64| {
            self.pair_growth(pair, |stats| counter(stats.queues()[side].1))
        };
        let batches = growth(|queue| queue.batches.get()).max(1);
        let mut row = vec![
            format!("{direction}{pair}"),
            self.amount(growth(|queue| queue.frames.get())),
            self.amount(growth(|queue| queue.trips.get())),
            self.amount(growth(|queue| queue.bytes.get())),
            self.amount(growth(|queue| queue.total_drops())),
            queue.held.get().to_string(),
            format!("{:.1}", growth(|queue| queue.batched()) as f64 / batches as f64),
            self.amount(growth(|queue| queue.kicks.get())),
            self.amount(growth(|queue| queue.interrupts.get())),
        ];
        if direction == "rx" {
            row.extend([
                self.amount(self.pair_growth(pair, |stats| stats.rx.stops.get())),
                self.amount(self.pair_growth(pair, |stats| stats.rx.wakes.get())),
                self.time(self.pair_growth(pair, |stats| stats.rx.stopped_ns.get())),
                match stats.rx.limit.get() {
                    0 => "-".into(),
                    limit => limit.to_string(),
                },
            ]);
        }
        row
    }

    fn summary(&self, out: &mut Formatter<'_>) -> fmt::Result {
        let Report { modes, front_end, tap, .. } = self.report;
        let on_off = |on| if on { "on" } else { "off" };
        writeln!(
            out,
            "modes      backpressure {}, aqm {}, rx-limit {}, io {}, batch {}, sandbox {}, coalesce {}",
            on_off(modes.backpressure),
            modes.aqm,
            modes.rx_limit,
            modes.io,
            modes.batch,
            on_off(modes.sandbox),
            if tap.coalescing_paused { "paused" } else { on_off(modes.coalesce) },
        )?;
        match front_end {
            Some(front_end) => {
                writeln!(out, "front end  connected, active pairs {:?}", front_end.active_pairs)?;
                writeln!(out, "features   {}", front_end.features.join(" "))?;
                self.memory(out, front_end)?;
            }
            None => writeln!(out, "front end  none")?,
        }
        for (direction, rate) in [("to", &modes.rate_to_guest), ("from", &modes.rate_from_guest)] {
            if let Some(rate) = rate {
                writeln!(out, "rate       {rate} {direction} the guest")?;
            }
        }
        if let Some(bytes) = modes.sndbuf {
            writeln!(out, "sndbuf     {bytes} bytes for each pair")?;
        }
        if let Some(FilterStats { leases, refused }) = &self.report.filter {
            writeln!(out, "filter     on")?;
            for LeaseStats { mac, address, seconds_left } in leases {
                writeln!(out, "lease      {address} for {mac}, {seconds_left}s left")?;
            }
            for RefusedAddress { address, seconds_ago } in refused {
                writeln!(out, "refused    {address}, last {seconds_ago}s ago")?;
            }
        }
        match &tap.device {
            Some(device) => self.device(out, device)?,
            None => {
                writeln!(out, "tap        {}: unknown; in another network namespace?", tap.name)?
            }
        }
        self.delay(out)?;
        if !tap.stalled_pairs.is_empty() {
            writeln!(out, "stalled    pairs {:?}: the guest takes no frames", tap.stalled_pairs)?;
        }
        if !tap.slow_pairs.is_empty() {
            writeln!(out, "slow       pairs {:?}: senders are not held back", tap.slow_pairs)?;
        }
        if tap.thinned_flows > 0 {
            writeln!(out, "floods     {} under early drop in the TAP", tap.thinned_flows)?;
        }
        Ok(())
    }

    fn delay(&self, out: &mut Formatter<'_>) -> fmt::Result {
        let delays = self.report.delays(self.earlier);
        let [median, tail] = [0.5, 0.99].map(|share| shown(delays.quantile(share)));
        write!(out, "delay      median {median}, 99% {tail} from the TAP to the guest")?;
        if self.qdisc_wait.is_some_and(|wait| !wait.is_zero()) {
            write!(out, ", after about {} in the qdisc", shown(self.qdisc_wait))?;
        }
        writeln!(out)
    }

    fn memory(&self, out: &mut Formatter<'_>, front_end: &FrontEnd) -> fmt::Result {
        let amount = |counter: fn(&ControlStats) -> u64| {
            self.amount(self.growth(|report| counter(&report.control)))
        };
        if let Some(mappings) = front_end.iotlb_mappings {
            writeln!(
                out,
                "iotlb      {mappings} mappings, misses {}, updates {}, invalidations {}",
                amount(|control| control.iotlb_misses),
                amount(|control| control.iotlb_updates),
                amount(|control| control.iotlb_invalidations),
            )?;
        }
        if front_end.postcopy {
            let faults = amount(|control| control.page_faults);
            writeln!(out, "post-copy  under way, page faults {faults}")?;
        }
        Ok(())
    }

    fn device(&self, out: &mut Formatter<'_>, device: &DeviceStats) -> fmt::Result {
        let amount = |counter: fn(&DeviceStats) -> u64| {
            let now = counter(device);
            self.amount(self.growth(|report| report.tap.device.as_ref().map_or(now, counter)))
        };
        if let Some(link) = &device.link {
            let state = if link.up { "up" } else { "down" };
            let carrier = if link.carrier { "carrier" } else { "no carrier" };
            write!(out, "link       {state}, {carrier}, mtu {}", link.mtu)?;
            link.bridge.iter().try_for_each(|bridge| write!(out, ", on {bridge}"))?;
            link.port_state.iter().try_for_each(|state| write!(out, " ({state})"))?;
            writeln!(out)?;
        }
        let QdiscStats { kind, backlog_frames, backlog_bytes, marks, .. } = &device.qdisc;
        write!(
            out,
            "qdisc      {kind}: backlog {backlog_frames} frames ({backlog_bytes} bytes), dropped {}",
            amount(|device| device.qdisc.drops),
        )?;
        if marks.is_some() {
            let overflows = amount(|device| device.qdisc.overflows.unwrap_or(0));
            write!(
                out,
                " ({overflows} when full), marked {}",
                amount(|device| device.qdisc.marks.unwrap_or(0))
            )?;
        }
        writeln!(out, ", requeued {}", amount(|device| device.qdisc.requeues))?;
        writeln!(
            out,
            "tap        {}: ring of {}, dropped {} towards the guest ({} shed), {} from it",
            self.report.tap.name,
            device.txqueuelen,
            amount(|device| device.tx_dropped.saturating_sub(device.tx_dropped_earlier)),
            amount(|device| device.shed),
            amount(|device| device.rx_dropped.saturating_sub(device.rx_dropped_earlier)),
        )?;
        match (device.tx_dropped_earlier, device.rx_dropped_earlier, self.earlier) {
            (0, 0, _) | (.., Some(_)) => Ok(()),
            (towards, from, None) => writeln!(
                out,
                "earlier    dropped {towards} towards a guest and {from} from it, before this backend started"
            ),
        }
    }

    fn stop_reasons(&self, out: &mut Formatter<'_>, pair: usize) -> fmt::Result {
        for reason in StopReason::ALL {
            let time =
                |stats: &PairStats| stats.rx.stop_reasons_ns.get(&reason).map_or(0, Counter::get);
            match self.pair_growth(pair, time) {
                0 => {}
                growth => writeln!(out, "rx{pair} waited {}: {reason}", self.time(growth))?,
            }
        }
        if let time @ 1.. = self.pair_growth(pair, |stats| stats.blocked_ns.get()) {
            writeln!(out, "pair {pair} waited {}: for translations or pages", self.time(time))?;
        }
        let time = self.pair_growth(pair, |stats| stats.tx.sndbuf_wait_ns.get());
        match self.pair_growth(pair, |stats| stats.tx.sndbuf_waits.get()) {
            0 if time == 0 => Ok(()),
            waits => writeln!(
                out,
                "tx{pair} waited {}: sndbuf, {} times",
                self.time(time),
                self.amount(waits)
            ),
        }
    }

    fn busy_polls(&self, out: &mut Formatter<'_>, pair: usize) -> fmt::Result {
        let hits = self.pair_growth(pair, |stats| stats.busy_poll.hits.get());
        let misses = self.pair_growth(pair, |stats| stats.busy_poll.misses.get());
        if hits == 0 && misses == 0 {
            return Ok(());
        }
        let [hits, misses] = [hits, misses].map(|polls| self.amount(polls));
        writeln!(out, "pair {pair} polled: {hits} paid, {misses} did not")
    }

    fn drops(&self, out: &mut Formatter<'_>, pair: usize, side: usize) -> fmt::Result {
        let (direction, queue) = self.report.pairs[pair].queues()[side];
        for reason in queue.drops.keys() {
            let count = |stats: &PairStats| {
                stats.queues()[side].1.drops.get(reason).map_or(0, Counter::get)
            };
            match self.pair_growth(pair, count) {
                0 => {}
                growth => {
                    writeln!(out, "{direction}{pair} dropped {}: {reason}", self.amount(growth))?
                }
            }
        }
        Ok(())
    }
}

impl Display for Table<'_> {
    fn fmt(&self, out: &mut Formatter<'_>) -> fmt::Result {
        self.summary(out)?;
        writeln!(out)?;
        let queues = || (0..self.report.pairs.len()).flat_map(|pair| [(pair, 0), (pair, 1)]);
        let mut rows = vec![HEADINGS.map(String::from).to_vec()];
        rows.extend(queues().map(|(pair, side)| self.row(pair, side)));
        columns(out, &rows, 0)?;
        (0..self.report.pairs.len()).try_for_each(|pair| self.stop_reasons(out, pair))?;
        (0..self.report.pairs.len()).try_for_each(|pair| self.busy_polls(out, pair))?;
        queues().try_for_each(|(pair, side)| self.drops(out, pair, side))
    }
}
