//! Latency against percentile, as SVG.

use super::{Report, text};
use crate::load::Latencies;
use crate::units;
use plotters::prelude::*;
use std::error::Error;

const SIZE: (u32, u32) = (960, 620);
const LINE_HEIGHT: i32 = 18;
const FONT: &str = "sans-serif";

/// Pairs of "nines" (2 is the 99th percentile) and nanoseconds, as far as the samples reach.
fn curve(Latencies(histogram): &Latencies) -> Vec<(f64, f64)> {
    let reach = (histogram.len().max(1) as f64).log10();
    let point = |step: u32| {
        let nines = reach * f64::from(step) / 200.0;
        let quantile = if step == 200 { 1.0 } else { 1.0 - 0.1_f64.powf(nines) };
        (nines, histogram.value_at_quantile(quantile).max(1) as f64)
    };
    (0..=200).map(point).collect()
}

fn percentile(nines: &f64) -> String {
    format!("{:.*}%", (*nines as usize).saturating_sub(2), 100.0 - 100.0 * 0.1_f64.powf(*nines))
}

/// A curve for each report, and for a lone report's stages. There is at least one report.
pub(super) fn draw(reports: &[Report]) -> Result<String, Box<dyn Error>> {
    let whole = |report: &Report| (report.case.to_string(), curve(&report.measured.latencies));
    let mut curves: Vec<_> = reports.iter().map(whole).collect();
    if let [report] = reports {
        curves
            .extend(report.stages().map(|(stage, latencies)| (stage.to_owned(), curve(latencies))));
    }
    let points = || curves.iter().flat_map(|(_, points)| points);
    let nines = points().map(|point| point.0).fold(2.0, f64::max).ceil();
    let lowest = points().map(|point| point.1).fold(f64::MAX, f64::min);
    let highest = points().map(|point| point.1).fold(1.0, f64::max);

    let mut svg = String::new();
    let page = SVGBackend::with_string(&mut svg, SIZE).into_drawing_area();
    page.fill(&WHITE)?;
    let facts = text::facts(&reports[0]);
    let (top, bottom) = page.split_vertically(LINE_HEIGHT * (facts.len() as i32 + 1));
    for (line, (label, value)) in (0..).zip(&facts) {
        top.draw_text(
            &format!("{label}: {value}"),
            &(FONT, 16).into(),
            (20, 12 + line * LINE_HEIGHT),
        )?;
    }
    let mut chart = ChartBuilder::on(&bottom)
        .margin(20)
        .margin_right(40)
        .x_label_area_size(40)
        .y_label_area_size(80)
        .build_cartesian_2d(0.0..nines, (lowest / 2.0..highest * 2.0).log_scale())?;
    chart
        .configure_mesh()
        .x_labels(nines as usize + 1)
        .x_max_light_lines(0)
        .x_label_formatter(&percentile)
        .y_label_formatter(&|nanos| units::nanos(*nanos))
        .x_desc("percentile")
        .y_desc("latency")
        .label_style((FONT, 15))
        .draw()?;
    for (index, (name, points)) in curves.iter().enumerate() {
        let pen =
            HSLColor((0.6 + index as f64 / curves.len() as f64) % 1.0, 0.8, 0.4).stroke_width(2);
        let series = chart.draw_series(LineSeries::new(points.iter().copied(), pen))?;
        series.label(name).legend(move |(x, y)| PathElement::new([(x, y), (x + 20, y)], pen));
    }
    let mut legend = chart.configure_series_labels();
    legend.position(SeriesLabelPosition::UpperLeft).background_style(WHITE.mix(0.8));
    legend.label_font((FONT, 14)).draw()?;
    page.present()?;
    drop((chart, top, bottom, page));
    Ok(svg)
}
