//! What becomes of the recorded timelines.

use std::fs;
use std::path::Path;
use std::time::Duration;

use crate::{Result, Timeline, perfetto, picture};

/// Reads the length of a recording, or of its picture.
pub fn duration(text: &str) -> Result<Duration> {
    let duration = humantime::parse_duration(&text.to_lowercase())?;
    let sensible = !duration.is_zero() && duration <= Duration::from_secs(60);
    sensible.then_some(duration).ok_or_else(|| "expected up to 60s".into())
}

/// A summary on standard output, and two files.
pub struct Report<'a> {
    /// Where the files go.
    pub directory: &'a Path,
    /// How much of each timeline the picture shows.
    pub window: Duration,
}

impl Report<'_> {
    /// Shows each timeline under its title.
    pub fn write(&self, timelines: &[(String, Timeline)]) -> Result<()> {
        for (title, timeline) in timelines {
            print!("{title}\n{timeline}");
        }
        picture::draw(timelines, self.window, &self.directory.join("timeline.svg"))?;
        fs::write(self.directory.join("timeline.json"), perfetto::trace(timelines).to_string())?;
        println!("{} has timeline.svg, and timeline.json for Perfetto.", self.directory.display());
        Ok(())
    }
}
