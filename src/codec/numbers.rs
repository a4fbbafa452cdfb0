//! Numbers as text, read straight into a tensor's bytes.

use berth_core::{
    error::{Error, Result, quoted},
    infer::Values,
    tensor::{Datatype, Element, HostTensor},
};

/// Below this, every whole number is an exact `f64`.
const EXACT_IN_F64: f64 = (1_u64 << 53) as f64;

pub struct Numbers {
    datatype: Datatype,
    data: Vec<u8>,
    guessed: bool,
    takes_null: bool,
    /// While the datatype is a guess and every value fits: the same values as BOOL or INT64.
    fallback: Option<(Datatype, Vec<u8>)>,
}

impl Numbers {
    pub fn new(datatype: Option<Datatype>) -> Self {
        let guessed = datatype.is_none();
        Self {
            datatype: datatype.unwrap_or(Datatype::Fp32),
            data: Vec::new(),
            guessed,
            takes_null: false,
            fallback: guessed.then(|| (Datatype::Int64, Vec::new())),
        }
    }

    /// As KServe's own client writes it.
    pub fn with_null_as_nan(self) -> Self {
        Self { takes_null: true, ..self }
    }

    pub fn len(&self) -> usize {
        self.data.len() / self.datatype.size()
    }

    #[inline]
    pub fn push(&mut self, token: &str) -> Result<()> {
        let null = || (self.takes_null && token == "null").then_some(Element::Float(f64::NAN));
        let element = if self.datatype.is_float() {
            parse_float(token).or_else(null)
        } else {
            parse_whole(token)
        };
        if self.add(element, || parse_whole(token)) { Ok(()) } else { Err(self.refuse(token)) }
    }

    /// For a number that did not come as text.
    pub fn push_element(&mut self, element: Element) -> Result<()> {
        let fitting = if self.datatype.is_float() { Some(element) } else { as_whole(element) };
        let refusal = |numbers: &Self| numbers.refuse(&element.as_f64().to_string());
        if self.add(fitting, || as_whole(element)) { Ok(()) } else { Err(refusal(self)) }
    }

    /// Says whether the datatype holds it.
    #[inline]
    fn add(&mut self, element: Option<Element>, whole: impl FnOnce() -> Option<Element>) -> bool {
        let before = self.data.len();
        if !element.is_some_and(|element| self.datatype.write(element, &mut self.data)) {
            self.data.truncate(before);
            return false;
        }
        if let Some((datatype, data)) = &mut self.fallback {
            let element = whole();
            let is_boolean = matches!(element, Some(Element::Bool(_)));
            if is_boolean && data.is_empty() {
                *datatype = Datatype::Bool;
            }
            if is_boolean != (*datatype == Datatype::Bool)
                || !element.is_some_and(|element| datatype.write(element, data))
            {
                self.fallback = None;
            }
        }
        true
    }

    #[cold]
    fn refuse(&self, token: &str) -> Error {
        Error::bad_input(match token {
            "" => "a value is missing".to_owned(),
            "null" => "null is not a number".to_owned(),
            _ if is_number(token) => {
                format!("{} cannot be held in {}", quoted(token), self.datatype)
            }
            _ => format!("{} is not a number", quoted(token)),
        })
    }

    pub fn finish(self, shape: Vec<usize>) -> Result<Values> {
        let fallback =
            self.fallback.map(|(datatype, data)| HostTensor::new(datatype, shape.clone(), data));
        let tensor = HostTensor::new(self.datatype, shape, self.data)?;
        Ok(Values { tensor, guessed: self.guessed, fallback: fallback.transpose()? })
    }
}

pub fn is_number(token: &str) -> bool {
    token.parse::<f64>().is_ok() || parse_boolean(token).is_some()
}

fn parse_boolean(token: &str) -> Option<Element> {
    let is = |word: &str| token.eq_ignore_ascii_case(word);
    (is("true") || is("false")).then(|| Element::Bool(is("true")))
}

/// Through `f64`, as Python reads it, so that the rounding is PyTorch's.
#[inline]
fn parse_float(token: &str) -> Option<Element> {
    match token.parse::<f64>() {
        Ok(value) if value.is_infinite() && token.contains(|c: char| c.is_ascii_digit()) => None,
        Ok(value) => Some(Element::Float(value)),
        Err(_) => parse_boolean(token),
    }
}

fn parse_whole(token: &str) -> Option<Element> {
    if let Ok(value) = token.parse() {
        return Some(Element::Integer(value));
    }
    as_whole(parse_float(token)?)
}

fn as_whole(element: Element) -> Option<Element> {
    match element {
        Element::Float(value) => (value.fract() == 0.0 && value.abs() < EXACT_IN_F64)
            .then_some(Element::Integer(value as i128)),
        whole => Some(whole),
    }
}
