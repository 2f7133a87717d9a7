//! One pair's use of a tenant's guard: it has each frame judged, and tells the tenant the outcome.

use std::sync::Arc;
use std::time::Instant;

use crate::card::{Kinds, Leased, Tenant};
use crate::guard::{Frame, Pass, Refusal};
use crate::stats::DropReason;

pub struct Filter {
    tenant: Arc<Tenant>,
    leased: Leased,
    /// When the batch began, and the kinds of address that its frames have had right.
    now: Instant,
    passed: Kinds,
}

impl Filter {
    pub fn new(tenant: Arc<Tenant>) -> Self {
        Self { tenant, leased: Leased::default(), now: Instant::now(), passed: Kinds::empty() }
    }

    pub fn begin_batch(&mut self, now: Instant) {
        self.now = now;
        self.tenant.update(&mut self.leased, now);
    }

    pub fn end_batch(&mut self) {
        self.tenant.note_passed(std::mem::take(&mut self.passed));
    }

    /// Returns why the frame may not leave, if it may not.
    #[inline(always)]
    pub fn refusal(&mut self, frame: Frame<'_>) -> Option<DropReason> {
        match self.tenant.guard.judge(frame, &self.leased.addresses) {
            Ok(pass) => {
                self.passed |= pass.into();
                if let Pass::DhcpRequest(bound) = pass {
                    self.tenant.shorten_lease(bound);
                }
                None
            }
            Err(Refusal { reason, address }) => {
                if let Some(address) = address {
                    self.end_batch();
                    self.tenant.note_refused(address, self.now);
                }
                Some(reason)
            }
        }
    }
}
