//! The middle of each timeline, as lanes over one time axis.

use std::ops::Range;
use std::path::Path;
use std::time::Duration;

use itertools::Itertools;
use plotters::coord::Shift;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use crate::timeline::{Series, Span};
use crate::{Result, Timeline};

/// In pixels: the lanes' names, the lanes, their notes, and the height of one lane.
const LEFT: i32 = 130;
const WIDTH: i32 = 620;
const RIGHT: i32 = 250;
const LANE: i32 = 30;
const GAP: i32 = 6;
/// The title, eight lanes and the axis.
const PANEL: i32 = 10 * (LANE + GAP);

const BLUE: RGBColor = RGBColor(0, 114, 178);
const RED: RGBColor = RGBColor(213, 94, 0);
/// For the labels of spans, in turn.
const COLOURS: [RGBColor; 4] =
    [RGBColor(230, 159, 0), RGBColor(0, 158, 115), RGBColor(204, 121, 167), RGBColor(86, 180, 233)];

struct Panel<'a, 'b> {
    area: &'a DrawingArea<SVGBackend<'b>, Shift>,
    window: Range<f64>,
    /// The baseline of the lane being drawn.
    bottom: i32,
}

#[allow(clippy::cast_possible_truncation, reason = "the share is between 0 and 1")]
fn pixels(share: f64, whole: i32) -> i32 {
    (share.clamp(0.0, 1.0) * f64::from(whole)).round() as i32
}

impl Panel<'_, '_> {
    fn x(&self, time: f64) -> i32 {
        LEFT + pixels((time - self.window.start) / (self.window.end - self.window.start), WIDTH)
    }

    fn y(&self, value: i64, most: i64) -> i32 {
        self.bottom - pixels(value as f64 / most.max(1) as f64, LANE)
    }

    fn text(&self, text: &str, side: HPos, at: (i32, i32), colour: RGBColor) -> Result<()> {
        let style =
            TextStyle::from(("sans-serif", 15)).pos(Pos::new(side, VPos::Center)).color(&colour);
        Ok(self.area.draw_text(text, &style, at)?)
    }

    /// Starts the next lane.
    fn lane(&mut self, name: &str, note: &str) -> Result<()> {
        self.bottom += LANE + GAP;
        let middle = self.bottom - LANE / 2;
        self.area.draw(&Rectangle::new(
            [(LEFT, self.bottom - LANE), (LEFT + WIDTH, self.bottom)],
            BLACK.mix(0.04).filled(),
        ))?;
        self.text(name, HPos::Right, (LEFT - GAP, middle), BLACK)?;
        self.text(note, HPos::Left, (LEFT + WIDTH + GAP, middle), BLACK)
    }

    fn level(&mut self, name: &str, series: &Series) -> Result<()> {
        let first = series.partition_point(|(time, _)| *time < self.window.start).saturating_sub(1);
        let seen =
            series[first..].iter().take_while(|(time, _)| *time < self.window.end).collect_vec();
        let (least, most) =
            seen.iter().map(|(_, frames)| *frames).minmax().into_option().unwrap_or_default();
        let range = if least == most {
            format!("{most} frames")
        } else {
            format!("{least} to {most} frames")
        };
        self.lane(name, if most == 0 { "none" } else { &range })?;
        let ends = seen.iter().skip(1).map(|(time, _)| *time).chain([self.window.end]);
        let steps = seen.iter().zip(ends).flat_map(|((start, frames), end)| {
            [*start, end].map(|time| (self.x(time), self.y(*frames, most)))
        });
        let outline = [(LEFT, self.bottom)]
            .into_iter()
            .chain(steps.dedup())
            .chain([(LEFT + WIDTH, self.bottom)]);
        Ok(self.area.draw(&Polygon::new(outline.collect_vec(), BLUE.mix(0.55)))?)
    }

    fn marks(
        &mut self,
        name: &str,
        marks: impl Iterator<Item = (f64, i64)>,
        colour: RGBColor,
    ) -> Result<()> {
        let seen = marks.filter(|(time, _)| self.window.contains(time)).collect_vec();
        let most = seen.iter().map(|(_, frames)| *frames).max().unwrap_or(0);
        let note = match seen.len() {
            0 => "none".into(),
            count if most <= 1 => count.to_string(),
            count => format!("{count}, of up to {most} frames"),
        };
        self.lane(name, &note)?;
        for (x, y) in
            seen.iter().map(|(time, frames)| (self.x(*time), self.y(*frames, most))).dedup()
        {
            self.area.draw(&Rectangle::new([(x, y), (x + 2, self.bottom)], colour.filled()))?;
        }
        Ok(())
    }

    /// The notes are the labels, in their colours.
    fn spans<'s>(
        &mut self,
        name: &str,
        prefix: &str,
        spans: impl Iterator<Item = &'s Span>,
    ) -> Result<()> {
        let seen = spans
            .filter(|span| span.end > self.window.start && span.start < self.window.end)
            .collect_vec();
        let labels = seen.iter().map(|span| &span.label).sorted().dedup().collect_vec();
        self.lane(name, if labels.is_empty() { "never" } else { "" })?;
        let count = i32::try_from(labels.len())?;
        for ((label, colour), line) in labels.into_iter().zip(COLOURS.into_iter().cycle()).zip(0..)
        {
            let y = self.bottom - LANE + LANE * (2 * line + 1) / (2 * count);
            self.text(&format!("{prefix}{label}"), HPos::Left, (LEFT + WIDTH + GAP, y), colour)?;
            for span in seen.iter().filter(|span| span.label == *label) {
                let (start, end) = (self.x(span.start), self.x(span.end));
                self.area.draw(&Rectangle::new(
                    [(start, self.bottom - LANE), (end.max(start + 1), self.bottom)],
                    colour.filled(),
                ))?;
            }
        }
        Ok(())
    }

    fn draw(&mut self, title: &str, timeline: &Timeline) -> Result<()> {
        self.text(title, HPos::Left, (LEFT, self.bottom - GAP), BLACK)?;
        self.level("qdisc's backlog", &timeline.backlog)?;
        self.spans("queue stopped", "woken by ", timeline.stops.iter())?;
        self.level("TAP's ring", &timeline.ring)?;
        self.marks("TAP's drops", timeline.tap_drops.iter().map(|time| (*time, 1)), RED)?;
        if timeline.batches.is_empty() {
            self.marks("frames read", timeline.reads.iter().map(|time| (*time, 1)), BLUE)?;
        } else {
            self.marks("batches", timeline.batches.iter().copied(), BLUE)?;
            self.spans(
                "delivery stopped",
                "",
                timeline.delivery.iter().filter(|span| span.label != "open"),
            )?;
            self.level("in-flight limit", &timeline.limit)?;
            self.marks("guest's refills", timeline.refills.iter().copied(), BLUE)?;
        }
        for step in 0..=5 {
            let time = 1e3 * (self.window.end - self.window.start) * f64::from(step) / 5.0;
            self.text(
                &format!("{time:.1} ms"),
                HPos::Center,
                (LEFT + WIDTH * step / 5, self.bottom + 2 * GAP),
                BLACK,
            )?;
        }
        Ok(())
    }
}

/// Draws `window` of each timeline, one below the other.
pub fn draw(timelines: &[(String, Timeline)], window: Duration, path: &Path) -> Result<()> {
    let size = (
        u32::try_from(LEFT + WIDTH + RIGHT)?,
        u32::try_from(PANEL)? * u32::try_from(timelines.len())?,
    );
    let area = SVGBackend::new(path, size).into_drawing_area();
    area.fill(&WHITE)?;
    for ((title, timeline), place) in timelines.iter().zip(0..) {
        let start = ((timeline.duration - window.as_secs_f64()) / 2.0).max(0.0);
        Panel {
            area: &area,
            window: start..start + window.as_secs_f64(),
            bottom: place * PANEL + LANE,
        }
        .draw(title, timeline)?;
    }
    Ok(area.present()?)
}
