//! What the kernel says of a qdisc.

use netlink_packet_core::Nla;
use netlink_packet_route::tc::{
    TcAttribute, TcFqCodelXstats, TcHandle, TcMessage, TcOption, TcQdiscFqCodelOption, TcStats2,
    TcXstats,
};

use crate::stats::QdiscStats;

#[derive(Clone, Debug)]
pub struct Qdisc {
    pub handle: TcHandle,
    pub parent: TcHandle,
    /// That of a fifo or of fq_codel: in bytes for `bfifo`, and else in frames.
    pub limit: Option<u32>,
    pub stats: QdiscStats,
}

impl Qdisc {
    /// The root's counters. It sums up its children's itself, but for those that only fq_codel has.
    pub fn total(all: &[Self]) -> QdiscStats {
        let sum = |count: fn(&QdiscStats) -> Option<u64>| {
            all.iter().filter_map(|qdisc| count(&qdisc.stats)).reduce(u64::saturating_add)
        };
        let root = all.iter().find(|qdisc| qdisc.parent == TcHandle::ROOT);
        QdiscStats {
            overflows: sum(|stats| stats.overflows),
            marks: sum(|stats| stats.marks),
            ..root.map(|root| root.stats.clone()).unwrap_or_default()
        }
    }

    fn read_option(&mut self, option: TcOption) {
        match option {
            TcOption::FqCodel(TcQdiscFqCodelOption::Limit(frames)) => self.limit = Some(frames),
            TcOption::Other(raw) if self.stats.kind.contains("fifo") && raw.value_len() == 4 => {
                let mut bytes = [0; 4];
                raw.emit_value(&mut bytes);
                self.limit = Some(u32::from_ne_bytes(bytes));
            }
            _ => {}
        }
    }

    fn read_counters(&mut self, group: TcStats2) {
        match group {
            TcStats2::Queue(queue) => {
                self.stats.backlog_frames = queue.qlen.into();
                self.stats.backlog_bytes = queue.backlog.into();
                self.stats.drops = queue.drops.into();
                self.stats.requeues = queue.requeues.into();
            }
            TcStats2::App(TcXstats::FqCodel(TcFqCodelXstats::Qdisc(own))) => {
                self.stats.overflows = Some(own.drop_overlimit.into());
                self.stats.marks = Some(u64::from(own.ecn_mark) + u64::from(own.ce_mark));
            }
            _ => {}
        }
    }
}

impl From<TcMessage> for Qdisc {
    fn from(TcMessage { header, attributes, .. }: TcMessage) -> Self {
        let mut qdisc = Self {
            handle: header.handle,
            parent: header.parent,
            limit: None,
            stats: QdiscStats::default(),
        };
        for attribute in attributes {
            match attribute {
                TcAttribute::Kind(kind) => qdisc.stats.kind = kind,
                TcAttribute::Options(options) => {
                    options.into_iter().for_each(|option| qdisc.read_option(option))
                }
                TcAttribute::Stats2(groups) => {
                    groups.into_iter().for_each(|group| qdisc.read_counters(group))
                }
                _ => {}
            }
        }
        qdisc
    }
}
