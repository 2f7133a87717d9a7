//! The plots. Each is drawn only if its scenario has run.

use std::error::Error;
use std::path::Path;

use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use crate::results::{Results, median};
use crate::{delay, timing};

const FONT: (&str, u32) = ("sans-serif", 15);
const OURS: RGBColor = RGBColor(0, 114, 178);
const OTHERS: RGBColor = RGBColor(150, 150, 150);

/// Bars of the time for each frame, relative to the bare loop.
pub fn cost(results: &Results, path: &Path) -> Result<(), Box<dyn Error>> {
    let shown = ["backend", "bare io_uring", "io plain", "vhost-net", "testpmd", "peer"];
    let rows = results
        .0
        .iter()
        .filter(|row| row.metric == timing::TIME && shown.contains(&row.contestant.as_str()));
    let bars: Vec<_> = rows
        .map(|row| {
            (
                row,
                median(&results.ratios(
                    ["cost", &row.case, &row.contestant, timing::TIME],
                    ["cost", &row.case, timing::BARE, timing::TIME],
                )),
            )
        })
        .filter(|(_, ratio)| ratio.is_finite())
        .collect();
    let Some(longest) = bars.iter().map(|(_, ratio)| *ratio).reduce(f64::max) else {
        return Ok(());
    };
    let area =
        SVGBackend::new(path, (720, 70 + 22 * u32::try_from(bars.len())?)).into_drawing_area();
    area.fill(&WHITE)?;
    let (count, margin) = (bars.len() as f64, 170);
    let mut chart = ChartBuilder::on(&area)
        .margin(10)
        .margin_left(margin)
        .x_label_area_size(45)
        .build_cartesian_2d(0.0..longest.max(1.0) * 1.1, 0.0..count)?;
    chart
        .configure_mesh()
        .disable_mesh()
        .label_style(FONT)
        .x_desc("time per frame / bare read or write loop (less is better)")
        .draw()?;
    for ((row, ratio), place) in bars.iter().zip(0..) {
        let (y, colour) = (
            count - f64::from(place) - 0.5,
            if row.contestant == "backend" { OURS } else { OTHERS },
        );
        let text = |side| TextStyle::from(FONT).pos(Pos::new(side, VPos::Center));
        chart
            .draw_series([Rectangle::new([(0.0, y - 0.4), (*ratio, y + 0.4)], colour.filled())])?;
        let (left, middle) = chart.backend_coord(&(0.0, y));
        area.draw_text(
            &format!("{}, {}", row.case, row.contestant),
            &text(HPos::Right),
            (left - 6, middle),
        )?;
        area.draw_text(
            &format!("{ratio:.2}"),
            &text(HPos::Left),
            (chart.backend_coord(&(*ratio, y)).0 + 4, middle),
        )?;
    }
    chart.draw_series([PathElement::new([(1.0, 0.0), (1.0, count)], BLACK.mix(0.4))])?;
    Ok(area.present()?)
}

/// The delay of each mode against the rate that its guest got.
pub fn delay(results: &Results, path: &Path) -> Result<(), Box<dyn Error>> {
    let rows = results.0.iter().filter(|row| {
        row.case == delay::PACED
            && row.metric == delay::MEDIAN
            && !row.samples.is_empty()
            && !matches!(&*row.contestant, "mixed sizes" | "qdisc pfifo")
    });
    let rate =
        |contestant| median(results.samples(["delay", delay::PACED, contestant, delay::RATE]));
    let points: Vec<_> = rows
        .map(|row| (row.contestant.as_str(), (rate(&row.contestant), median(&row.samples))))
        .collect();
    if points.is_empty() {
        return Ok(());
    }
    let fastest = points.iter().map(|(_, point)| point.0).fold(0.0, f64::max);
    let delays = || points.iter().map(|(_, point)| point.1);
    let (least, most) = (delays().fold(f64::MAX, f64::min), delays().fold(0.0, f64::max));
    let area = SVGBackend::new(path, (720, 480)).into_drawing_area();
    area.fill(&WHITE)?;
    let mut chart = ChartBuilder::on(&area)
        .margin(10)
        .x_label_area_size(45)
        .y_label_area_size(60)
        .build_cartesian_2d(0.0..1.3 * fastest, (least / 3.0..1.5 * most).log_scale())?;
    let mut mesh = chart.configure_mesh();
    mesh.light_line_style(WHITE)
        .label_style(FONT)
        .x_desc("frames that the guest took (thousands/s)")
        .y_desc("median delay of a probe (ms)")
        .draw()?;
    chart.draw_series(points.iter().zip([true, false].into_iter().cycle()).map(
        |((name, point), left)| {
            let (side, offset) = if left { (HPos::Right, -8) } else { (HPos::Left, 8) };
            let label = Text::new(
                name.to_string(),
                (offset, 0),
                TextStyle::from(FONT).pos(Pos::new(side, VPos::Center)),
            );
            EmptyElement::at(*point)
                + Circle::new((0, 0), 5, if *name == "stock" { OTHERS } else { OURS }.filled())
                + label
        },
    ))?;
    Ok(area.present()?)
}
