//! Records for a model's own code, which gets each as a body of one line.

use std::sync::OnceLock;

use serde::de::IgnoredAny;
use serde_json::Value;

use super::{Job, requests::Line};
use crate::{
    codec::{
        Format,
        records::{self, Sheet},
    },
    config::Models,
    error::{Error, Kind, Result},
    hosted::{Message, Route},
};

impl Job {
    pub(super) async fn answer_in_python(
        &self,
        sheet: &mut Sheet,
        reply_format: Format,
    ) -> Result<Vec<String>> {
        let columns = sheet.columns.as_ref();
        // A script that reads a header gets it with every record.
        let header = columns
            .filter(|columns| columns.names.is_some() && self.target.model.kind == Models::Python)
            .map(|columns| {
                let names: Vec<String> =
                    columns.inputs.iter().map(|&column| columns.name_of(column)).collect();
                names.join(&char::from(columns.delimiter).to_string()) + "\n"
            });
        let (has_ids, names) =
            (columns.is_some_and(|columns| !columns.ids.is_empty()), OnceLock::new());
        let mut usual = Message { route: Route::Record, ..self.target.message.clone() };
        for (name, format) in [("content-type", self.format), ("accept", reply_format)] {
            if !usual.headers.iter().any(|(given, value)| given == name && value != "*/*") {
                let format = if format == Format::Csv { format } else { Format::Json };
                usual.headers.push((name.to_owned(), format.media_type().to_owned()));
            }
        }
        let answer = async |line: Line| {
            let body = match line {
                Line::Json(text) => text,
                Line::Cells(cells) => header.clone().unwrap_or_default() + &cells.concat(),
            };
            let reply =
                self.target.host_whole(Message { body: body.into(), ..usual.clone() }).await?;
            let (text, is_json) = (
                reply.body.trim_ascii_end(),
                serde_json::from_slice::<IgnoredAny>(&reply.body).is_ok(),
            );
            match text.split(|&byte| byte == b'\n').collect::<Vec<_>>()[..] {
                [line @ [_, ..]] if has_ids && reply_format != Format::Csv && !is_json => {
                    Ok(Value::from(String::from_utf8_lossy(line)).to_string().into_bytes())
                }
                [line @ [_, ..]] => Ok(line.to_vec()),
                // No string in JSON spans lines.
                ref lines if is_json => {
                    Ok(lines.iter().flat_map(|line| line.trim_ascii()).copied().collect())
                }
                [own, line] if header.is_some() && reply_format == Format::Csv => {
                    names.get_or_init(|| records::names_in(own));
                    Ok(line.to_vec())
                }
                _ => Err(Error::new(
                    Kind::Internal,
                    "the handler's answer to one record is not one line; declare a header with --csv-header, or set --whole-bodies",
                )),
            }
        };
        self.answer_each(sheet, answer).await?;
        Ok(names.into_inner().unwrap_or(vec!["output".to_owned()]))
    }
}
