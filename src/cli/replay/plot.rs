//! Lines over two axes, as SVG or for a terminal.

use std::fmt::Write;

use html_escape::encode_text;

use super::latency::rounded;

const WIDTH: f64 = 480.0;
const HEIGHT: f64 = 300.0;
/// Left, top, right and bottom.
const MARGINS: [f64; 4] = [64.0, 10.0, 20.0, 42.0];
/// A line with more points does not mark them.
const MAX_MARKS: usize = 32;
const COLUMNS: usize = 60;
const ROWS: usize = 12;
const SIGNS: [char; 2] = ['o', 'x'];

#[derive(Clone, Copy)]
pub struct Axis {
    name: &'static str,
    is_logarithmic: bool,
}

pub struct Plot {
    title: &'static str,
    axes: [Axis; 2],
    lines: Vec<(String, Vec<[f64; 2]>)>,
    limit: Option<(&'static str, f64)>,
}

/// An axis with its ticks, of which there are at least two.
struct Scale {
    is_logarithmic: bool,
    ticks: Vec<f64>,
}

impl Axis {
    /// It starts at zero.
    pub fn linear(name: &'static str) -> Self {
        Self { name, is_logarithmic: false }
    }

    pub fn logarithmic(name: &'static str) -> Self {
        Self { name, is_logarithmic: true }
    }
}

impl Scale {
    fn new(Axis { is_logarithmic, .. }: Axis, values: &[f64]) -> Self {
        let most = values.iter().copied().reduce(f64::max).unwrap_or(1.0).max(f64::MIN_POSITIVE);
        let least = values.iter().copied().fold(most, f64::min).max(most * 1e-12);
        let ticks = if is_logarithmic {
            let first = least.log10().floor() as i32;
            let last = (most.log10().ceil() as i32).max(first + 1);
            (first..=last).map(|power| 10_f64.powi(power)).collect()
        } else {
            let unit = 10_f64.powf((most / 5.0).log10().floor());
            let step = [1.0, 2.0, 5.0]
                .map(|times| times * unit)
                .into_iter()
                .find(|step| most <= 5.0 * step);
            let step = step.unwrap_or(10.0 * unit);
            (0..=(most / step).ceil() as usize).map(|index| index as f64 * step).collect()
        };
        Self { is_logarithmic, ticks }
    }

    /// From 0 to 1.
    fn place(&self, value: f64) -> f64 {
        let all = [self.ticks[0], value, self.ticks[self.ticks.len() - 1]];
        let [first, value, last] = if self.is_logarithmic { all.map(f64::ln) } else { all };
        ((value - first) / (last - first)).clamp(0.0, 1.0)
    }
}

fn tick_text(tick: f64) -> String {
    match rounded(tick) {
        text if text.contains('e') => format!("{tick:.0e}"),
        text if text.contains('.') => text.trim_end_matches('0').trim_end_matches('.').into(),
        text => text,
    }
}

impl Plot {
    pub fn new(title: &'static str, x: Axis, y: Axis) -> Self {
        Self { title, axes: [x, y], lines: Vec::new(), limit: None }
    }

    pub fn line(&mut self, name: &str, points: impl Iterator<Item = (f64, f64)>) {
        self.lines.push((name.into(), points.map(<[f64; 2]>::from).collect()));
    }

    /// A level line.
    pub fn limit(&mut self, name: &'static str, y: f64) {
        self.limit = Some((name, y));
    }

    fn scales(&self) -> [Scale; 2] {
        [0, 1].map(|axis| {
            let points = self.lines.iter().flat_map(|(_, points)| points);
            let limit = self.limit.filter(|_| axis == 1).map(|(_, y)| y);
            Scale::new(
                self.axes[axis],
                &Vec::from_iter(points.map(|point| point[axis]).chain(limit)),
            )
        })
    }

    /// The page's style gives it its colours.
    pub fn to_html(&self) -> Result<String, std::fmt::Error> {
        let [left, top, right, bottom] = MARGINS;
        let [across, up] = self.scales();
        let x = |value| left + across.place(value) * (WIDTH - left - right);
        let y = |value| HEIGHT - bottom - up.place(value) * (HEIGHT - top - bottom);
        let end = WIDTH - right;
        let mut html = format!("<figure><figcaption><b>{}</b>", self.title);
        for (index, (name, _)) in
            self.lines.iter().enumerate().filter(|(_, line)| !line.0.is_empty())
        {
            write!(html, r#" <span class="series{index}">● {}</span>"#, encode_text(name))?;
        }
        write!(
            html,
            r#"</figcaption><svg viewBox="0 0 {WIDTH} {HEIGHT}" role="img" aria-label="{}">"#,
            self.title
        )?;
        for &tick in &up.ticks {
            write!(html, r#"<path class="grid" d="M{left} {:.1}H{end}"/>"#, y(tick))?;
            write!(
                html,
                r#"<text x="{}" y="{:.1}" text-anchor="end">{}</text>"#,
                left - 6.0,
                y(tick) + 4.0,
                tick_text(tick)
            )?;
        }
        let centred = |x: f64, y: f64, text: &str| {
            format!(r#"<text x="{x:.1}" y="{y}" text-anchor="middle">{text}</text>"#)
        };
        html.extend(
            across
                .ticks
                .iter()
                .map(|&tick| centred(x(tick), HEIGHT - bottom + 17.0, &tick_text(tick))),
        );
        html += &centred(left.midpoint(end), HEIGHT - 6.0, self.axes[0].name);
        write!(
            html,
            r#"<g transform="rotate(-90)">{}</g>"#,
            centred((bottom - top - HEIGHT) / 2.0, 12.0, self.axes[1].name)
        )?;
        if let Some((name, level)) = self.limit {
            write!(html, r#"<path class="limit" d="M{left} {:.1}H{end}"/>"#, y(level))?;
            write!(html, r#"<text x="{}" y="{:.1}">{name}</text>"#, left + 4.0, y(level) + 14.0)?;
        }
        for (index, (_, points)) in self.lines.iter().enumerate() {
            let places =
                Vec::from_iter(points.iter().map(|&[a, b]| format!("{:.1},{:.1}", x(a), y(b))));
            write!(html, r#"<g class="series{index}"><polyline points="{}"/>"#, places.join(" "))?;
            for &[a, b] in points.iter().filter(|_| points.len() <= MAX_MARKS) {
                write!(html, r#"<circle cx="{:.1}" cy="{:.1}" r="3"/>"#, x(a), y(b))?;
            }
            html += "</g>";
        }
        Ok(html + "</svg></figure>")
    }

    pub fn to_text(&self) -> String {
        let [across, up] = self.scales();
        let row_of = |value| ROWS - (up.place(value) * ROWS as f64).round() as usize;
        let mut rows = [[' '; COLUMNS + 1]; ROWS + 1];
        self.limit.iter().for_each(|&(_, level)| rows[row_of(level)].fill('-'));
        let mut key = self.axes[1].name.to_owned();
        for ((name, points), sign) in self.lines.iter().zip(SIGNS) {
            key += &format!("   {sign} {name}");
            for &[x, y] in points {
                rows[row_of(y)][(across.place(x) * COLUMNS as f64).round() as usize] = sign;
            }
        }
        let mut lines = vec![format!("{:>6}{key}", "")];
        for (index, row) in rows.iter().enumerate() {
            let tick = up.ticks.iter().find(|&&tick| row_of(tick) == index);
            let tick = tick.copied().map(tick_text).unwrap_or_default();
            lines.push(format!("{tick:>8} |{}", String::from_iter(row).trim_end()));
        }
        let last =
            format!("{} {}", tick_text(across.ticks[across.ticks.len() - 1]), self.axes[0].name);
        lines.push(format!("{:>10}{}\n{:>11}{last:>COLUMNS$}\n", "+", "-".repeat(COLUMNS + 1), 0));
        lines.join("\n")
    }
}
