//! A line chart, as inline SVG.

use std::fmt::Write;

use super::html::{Html, escape};

const SIZE: (f64, f64) = (520.0, 210.0);
const LEFT: f64 = 62.0;
const RIGHT: f64 = SIZE.0 - 22.0;
const TOP: f64 = 14.0;
const BOTTOM: f64 = SIZE.1 - 24.0;
const COLOURS: usize = 10;
pub const RED: usize = 3;
pub const GREY: usize = 8;
/// With more points than this, only lone ones get a dot.
const MAX_DOTS: usize = 30;

pub struct Chart {
    pub title: String,
    pub x: Axis,
    pub y: Axis,
    pub lines: Vec<Line>,
    /// Shaded ranges of `x`, each with a label.
    pub bands: Vec<(f64, f64, String)>,
}

#[derive(Clone, Copy)]
pub struct Axis {
    pub label: fn(f64) -> String,
    pub scale: Scale,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Scale {
    /// A linear axis from zero to at least this value.
    Linear(f64),
    /// Like `Linear`, with ticks at whole numbers.
    Whole(f64),
    Log,
}

pub struct Line {
    pub name: String,
    pub colour: usize,
    pub dashed: bool,
    /// Each run of points is joined up.
    pub runs: Vec<Vec<(f64, f64)>>,
}

impl Line {
    pub fn new(name: impl Into<String>, colour: usize, runs: Vec<Vec<(f64, f64)>>) -> Self {
        Self { name: name.into(), colour: colour % COLOURS, dashed: false, runs }
    }

    pub fn dashed(self) -> Self {
        Self { dashed: true, ..self }
    }

    fn points(&self) -> impl Iterator<Item = (f64, f64)> {
        self.runs.iter().flatten().copied()
    }
}

/// An axis, fitted to its values.
struct FittedAxis {
    is_log: bool,
    ticks: Vec<f64>,
}

impl FittedAxis {
    fn new(scale: Scale, values: impl Iterator<Item = f64>) -> Self {
        let values = values.filter(|it| it.is_finite() && *it > 0.0);
        let (low, high) = values.fold((f64::MAX, 0.0_f64), |(a, b), it| (a.min(it), b.max(it)));
        let (Scale::Linear(least) | Scale::Whole(least)) = scale else {
            let high = high.clamp(1e-3, 1e12);
            let low = low.clamp(1e-3, high);
            let factors = if high / low < 30.0 { &[1.0, 2.0, 5.0][..] } else { &[1.0] };
            let all =
                (-3..=13).flat_map(|power| factors.iter().map(move |it| it * 10_f64.powi(power)));
            let all = Vec::from_iter(all);
            let first = all.iter().rposition(|tick| *tick <= low).unwrap_or(0);
            let last = all.iter().position(|tick| *tick >= high).unwrap_or(0).max(first + 1);
            return Self { is_log: true, ticks: all[first..=last].to_vec() };
        };
        let high = Some(high.max(least)).filter(|high| *high > 1e-9).unwrap_or(1.0).min(1e18);
        let unit = 10_f64.powf((high / 6.0).log10().floor());
        let step =
            [1.0, 2.0, 5.0, 10.0].map(|it| it * unit).into_iter().find(|it| it * 6.0 >= high);
        let step = step.unwrap_or(high).max(if scale == Scale::Whole(least) { 1.0 } else { 0.0 });
        let ticks = (0..=7).map(|count| f64::from(count) * step);
        Self {
            is_log: false,
            ticks: ticks.take_while(|tick| *tick < high + step * 0.999).collect(),
        }
    }

    fn place(&self, value: f64, from: f64, to: f64) -> f64 {
        let (low, high) = (self.ticks[0], self.ticks[self.ticks.len() - 1]);
        let value = value.clamp(low, high);
        let share = if self.is_log { (value / low).ln() / (high / low).ln() } else { value / high };
        from + (to - from) * share
    }
}

impl Chart {
    /// Draws nothing if it has no point.
    pub fn draw(mut self, html: &mut Html) {
        self.lines.retain(|line| line.points().next().is_some());
        if self.lines.iter().all(|line| line.dashed) {
            return;
        }
        html.within("figure", |html| {
            html.text("figcaption", &self.title);
            self.svg(&mut html.0).expect("a string takes any text");
            html.within("div class=legend", |html| {
                for Line { name, colour, dashed, .. } in &self.lines {
                    let class = if *dashed { "dashed" } else { "solid" };
                    let key = format!("<i class={class} style='color:var(--c{colour})'></i>");
                    html.0 += &format!("<span>{key}{}</span>", escape(name));
                }
            });
        });
    }

    fn svg(&self, out: &mut String) -> std::fmt::Result {
        let points = || self.lines.iter().flat_map(Line::points);
        let across = FittedAxis::new(self.x.scale, points().map(|point| point.0));
        let up = FittedAxis::new(self.y.scale, points().map(|point| point.1));
        let (x, y) = (|it| across.place(it, LEFT, RIGHT), |it| up.place(it, BOTTOM, TOP));
        let text = |x: f64, y: f64, anchor, text: &str| {
            format!("<text x='{x:.1}' y='{y:.1}' text-anchor='{anchor}'>{}</text>", escape(text))
        };
        let title = escape(&self.title);
        write!(out, "<svg viewBox='0 0 {} {}' role='img' aria-label='{title}'>", SIZE.0, SIZE.1)?;
        for (from, to, label) in &self.bands {
            let (left, width, height) = (x(*from), (x(*to) - x(*from)).max(0.0), BOTTOM - TOP);
            write!(
                out,
                "<rect class='band' x='{left:.1}' y='{TOP}' width='{width:.1}' height='{height}'/>"
            )?;
            if width > 6.0 * label.len() as f64 {
                *out += &text(left + width / 2.0, TOP - 4.0, "middle", label);
            }
        }
        for &tick in &up.ticks {
            write!(
                out,
                "<line class='grid' x1='{LEFT}' x2='{RIGHT}' y1='{0:.1}' y2='{0:.1}'/>",
                y(tick)
            )?;
            *out += &text(LEFT - 8.0, y(tick) + 4.0, "end", &(self.y.label)(tick));
        }
        for &tick in &across.ticks {
            *out += &text(x(tick), BOTTOM + 17.0, "middle", &(self.x.label)(tick));
        }
        // The first in the legend is drawn on top.
        for line in self.lines.iter().rev() {
            write!(out, "<g style='color:var(--c{})'>", line.colour)?;
            let has_dots = !line.dashed && line.points().count() <= MAX_DOTS;
            for run in line.runs.iter().filter(|run| !run.is_empty()) {
                let path =
                    Vec::from_iter(run.iter().map(|it| format!("{:.1} {:.1}", x(it.0), y(it.1))));
                let class = if line.dashed { "dashed" } else { "solid" };
                write!(out, "<path class='{class}' d='M{}'/>", path.join("L"))?;
                for &(a, b) in run.iter().filter(|_| has_dots || run.len() == 1) {
                    let hint = escape(format!(
                        "{}: {}, {}",
                        line.name,
                        (self.x.label)(a),
                        (self.y.label)(b)
                    ));
                    write!(
                        out,
                        "<circle cx='{:.1}' cy='{:.1}' r='2.5'><title>{hint}</title></circle>",
                        x(a),
                        y(b)
                    )?;
                }
            }
            *out += "</g>";
        }
        write!(out, "</svg>")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_axis_has_a_few_ticks_around_its_values_whatever_they_are() {
        for scale in [Scale::Linear(0.0), Scale::Whole(1.0), Scale::Log] {
            for values in [[0.0, 0.0], [0.004, 0.3], [7.0, 7.0], [10.0, 10.0], [3.0, 61_000.0]] {
                let axis = FittedAxis::new(scale, values.into_iter());
                assert!((2..=8).contains(&axis.ticks.len()), "{values:?}: {:?}", axis.ticks);
                assert!(*axis.ticks.last().unwrap() >= values[1], "{values:?}");
                assert!(values.iter().all(|it| (0.0..=1.0).contains(&axis.place(*it, 0.0, 1.0))));
            }
        }
    }
}
