//! How far a measurement has moved between two runs, and whether that is more than noise.

/// The estimate of Hodges and Lehmann, which assumes no distribution and is not moved by an
/// outlier.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Shift {
    /// The median of the differences between each new and each old sample.
    pub estimate: f64,
    /// Its confidence interval of 95%, unless there are too few samples for one.
    pub interval: Option<[f64; 2]>,
}

impl Shift {
    /// `None` if either has no sample.
    pub fn between(old: &[f64], new: &[f64]) -> Option<Self> {
        let mut differences =
            Vec::from_iter(old.iter().flat_map(|old| new.iter().map(move |new| new - old)));
        differences.sort_by(f64::total_cmp);
        let count = differences.len();
        // The normal approximation of Mann and Whitney's U says how many to leave out at each end.
        let margin = 1.96 * ((count * (old.len() + new.len() + 1)) as f64 / 12.0).sqrt();
        let outside =
            (0..count).take_while(|rank| *rank as f64 + 0.5 <= count as f64 / 2.0 - margin).last();
        let interval = outside.map(|rank| [differences[rank], differences[count - 1 - rank]]);
        Some(Self { estimate: *differences.get(count / 2)?, interval })
    }

    /// Whether noise would explain it, if that can be said.
    pub fn is_noise(&self) -> Option<bool> {
        self.interval.map(|[least, most]| (least..=most).contains(&0.0))
    }
}

#[cfg(test)]
mod tests {
    use super::Shift;

    #[test]
    fn noise_is_rarely_taken_for_a_change_and_a_change_is_found() {
        let mut random = fastrand::Rng::with_seed(1);
        for (count, change, expected) in
            [(5, 0.0, 0..=50), (15, 0.0, 20..=70), (9, 1.0, 1000..=1000)]
        {
            let mut samples = |base| Vec::from_iter((0..count).map(|_| base + random.f64()));
            let shifts =
                (0..1000).filter_map(|_| Shift::between(&samples(10.0), &samples(10.0 + change)));
            let found = shifts.filter(|shift| shift.is_noise() == Some(false)).count();
            assert!(expected.contains(&found), "{found} with {count} samples");
        }
    }

    #[test]
    fn three_samples_are_too_few() {
        let shift = Shift::between(&[1.0, 2.0, 3.0], &[11.0, 12.0, 13.0]);
        assert_eq!(shift, Some(Shift { estimate: 10.0, interval: None }));
        assert_eq!(Shift::between(&[], &[1.0]), None);
    }
}
