//! A report: one HTML page with no script, which asks for nothing.

use std::path::Path;

use berth_core::error::{Error, Result};
use html_escape::encode_text;

use super::plot::Plot;

pub struct Page(String);

impl Page {
    pub fn new(title: &str) -> Self {
        let title = encode_text(title);
        Self(format!("{}<title>{title}</title>\n<h1>{title}</h1>\n", include_str!("page.html")))
    }

    pub fn verdict(&mut self, text: &str, is_good: bool) {
        let class = if is_good { "good" } else { "bad" };
        self.0 += &format!("<p class=\"{class}\">{}</p>\n", encode_text(text));
    }

    pub fn list(&mut self, items: &[String]) {
        self.0 += &format!("<ul>{}</ul>\n", each_in("li", items));
    }

    pub fn plot(&mut self, plot: &Plot) {
        // Writing to a string cannot fail.
        self.0 += &plot.to_html().unwrap_or_default();
    }

    pub fn table(
        &mut self,
        title: &str,
        headings: &[&str],
        rows: impl Iterator<Item = Vec<String>>,
    ) {
        self.0 += &format!(
            "\n<h2>{}</h2>\n<table><tr>{}</tr>\n",
            encode_text(title),
            each_in("th", headings)
        );
        self.0.extend(rows.map(|row| format!("<tr>{}</tr>\n", each_in("td", &row))));
        self.0 += "</table>\n";
    }

    pub fn write(&self, file: &Path) -> Result<()> {
        std::fs::write(file, &self.0).map_err(|error| Error::io(file, error))
    }
}

fn each_in(tag: &str, texts: &[impl AsRef<str>]) -> String {
    texts.iter().map(|text| format!("<{tag}>{}</{tag}>", encode_text(text))).collect()
}
