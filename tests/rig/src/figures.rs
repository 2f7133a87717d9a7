//! What the benchmarks and the comparison of kernels make of their samples.

/// The value below which `percent` of the samples lie.
pub fn percentile(samples: &[f64], percent: usize) -> f64 {
    let mut sorted = samples.to_vec();
    sorted.sort_by(f64::total_cmp);
    sorted.get(sorted.len() * percent / 100).or(sorted.last()).copied().unwrap_or(f64::NAN)
}

/// The middle sample, or the greater of the two in the middle.
pub fn median(samples: &[f64]) -> f64 {
    percentile(samples, 50)
}

/// Three significant digits, or a whole number.
pub fn figure(value: f64) -> String {
    let decimals =
        [100.0, 10.0, 1.0].iter().filter(|bound| value != 0.0 && value.abs() < **bound).count();
    format!("{value:.decimals$}")
}
