//! Each row's ratio and spread beside its target, as SVG.

use crate::Result;
use crate::figures::Summary;
use crate::rows::{Row, Target};
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

const WIDTH: u32 = 1000;
const ROW_HEIGHT: u32 = 22;
const FONT: &str = "sans-serif";
const MET: RGBColor = RGBColor(0x1b, 0x7f, 0x3b);
const MISSED: RGBColor = RGBColor(0xc6, 0x28, 0x28);
const PLAIN: RGBColor = RGBColor(0x70, 0x70, 0x70);
const CAPTION: &str = "verbring over its peer: median, spread and target (green: met; red: missed)";

/// The axis counts doublings.
fn place(ratio: f64) -> f64 {
    ratio.log2().clamp(-10.0, 10.0)
}

pub fn draw(results: &[(&Row, &Summary)]) -> Result<String> {
    let results: Vec<_> = results.iter().filter(|(row, _)| row.peer.is_some()).collect();
    let ends = || results.iter().flat_map(|(_, summary)| [summary.spread.0, summary.spread.1]);
    let left = ends().map(place).fold(-1.0, f64::min).floor();
    let right = ends().map(place).fold(4.0, f64::max).ceil();
    let rows = results.len() as f64;

    let mut svg = String::new();
    let size = (WIDTH, ROW_HEIGHT * results.len() as u32 + 120);
    let page = SVGBackend::with_string(&mut svg, size).into_drawing_area();
    page.fill(&WHITE)?;
    let mut chart = ChartBuilder::on(&page)
        .caption(CAPTION, (FONT, 18))
        .margin(15)
        .margin_left(350)
        .x_label_area_size(30)
        .build_cartesian_2d(left..right, 0.0..rows + 1.0)?;
    let mut mesh = chart.configure_mesh();
    mesh.disable_y_mesh().x_max_light_lines(0).x_labels((right - left) as usize + 1);
    mesh.x_label_formatter(&|x| format!("{}×", x.exp2())).label_style((FONT, 15)).draw()?;
    chart.draw_series([PathElement::new([(0.0, 0.0), (0.0, rows + 1.0)], BLACK)])?;
    let label = TextStyle::from((FONT, 15)).pos(Pos::new(HPos::Right, VPos::Center));
    for (index, (row, summary)) in results.iter().enumerate() {
        let y = rows - index as f64;
        let colour = summary.is_met.map_or(PLAIN, |is_met| if is_met { MET } else { MISSED });
        let spread = [summary.spread.0, summary.spread.1].map(|end| (place(end), y));
        chart.draw_series([PathElement::new(spread, colour.stroke_width(2))])?;
        chart.draw_series([Circle::new((place(summary.score), y), 4, colour.filled())])?;
        let sign = match row.target {
            Target::AtMost(bound) => Some(("≤", bound)),
            Target::AtLeast(bound) => Some(("≥", bound)),
            Target::None => None,
        };
        let tick = |(_, bound)| [(place(bound), y - 0.35), (place(bound), y + 0.35)];
        chart.draw_series(sign.map(|sign| PathElement::new(tick(sign), BLACK.stroke_width(2))))?;
        let target = sign.map(|(sign, bound)| format!(" ({sign} {bound})")).unwrap_or_default();
        let (x, y) = chart.backend_coord(&(left, y));
        page.draw_text(&format!("{}{target}", row.name), &label, (x - 8, y))?;
    }
    page.present()?;
    drop(chart);
    drop(page);
    Ok(svg)
}
