//! Matches a request's inputs to `forward`'s parameters.

use berth_core::{
    bad_input, bail,
    error::{Error, Result, listed, quoted},
    infer::{Form, Input, Request, Values},
    ports::position_in,
    tensor::{Datatype, TensorSpec},
};
use berth_engine::{Container, Parameter, ScriptFacts, Slot};

/// One input of a call, in its place.
#[derive(Debug, Clone, PartialEq)]
pub struct Column {
    pub slot: Slot,
    pub values: Values,
}

/// A request's inputs in the order that `forward` takes them.
pub struct Bound {
    pub columns: Vec<Column>,
    /// `None` when the inputs have no axis of rows in common, so that they must run as they are.
    pub rows: Option<usize>,
    /// A batch axis was added to a bare row, and must be taken off the answer.
    pub added_batch_axis: bool,
}

pub struct KnownInput {
    pub slot: Slot,
    pub spec: TensorSpec,
    /// A shape to warm up with, when all sizes but the number of rows are known.
    pub example_shape: Option<Vec<usize>>,
}

pub struct Signature {
    parameters: Vec<Parameter>,
    pub known: Vec<KnownInput>,
    /// A declared signature is enforced. A trace's example inputs are only a hint.
    pub is_declared: bool,
}

impl Signature {
    /// `by_position` lets a declared name be none of the model's.
    pub fn new(
        facts: &ScriptFacts,
        declared: Option<&[TensorSpec]>,
        by_position: bool,
    ) -> Result<Self> {
        let parameters = facts.parameters.clone();
        if let Some(parameter) =
            parameters.iter().find(|parameter| parameter.container.is_none() && !parameter.optional)
        {
            return Err(bad_input!(
                "forward's argument {} is not a tensor, or a list, tuple or dict of tensors",
                parameter.name
            )
            .advise("give it a default value, or wrap the model so that it takes only tensors"));
        }
        let mut signature = Self { parameters, known: Vec::new(), is_declared: false };
        let Some(declared) = declared else {
            for (slot, datatype, shape) in &facts.traced_inputs {
                let spec =
                    TensorSpec::with_any_rows(&slot.name(&signature.parameters), *datatype, shape);
                let example_shape = Some(shape.clone());
                signature.known.push(KnownInput { slot: slot.clone(), spec, example_shape });
            }
            return Ok(signature);
        };
        let mismatch = |error| bad_input!("the declared inputs do not fit forward").advise(error);
        let mut known = Vec::new();
        for (position, spec) in declared.iter().enumerate() {
            let size = |(axis, &size): (usize, &i64)| {
                if axis == 0 && size == -1 { Some(1) } else { size.try_into().ok() }
            };
            let example_shape = spec.shape.iter().enumerate().map(size).collect();
            let position = position_in(&spec.name).filter(|_| by_position).unwrap_or(position);
            let slot = signature.slot_for(&spec.name, position);
            let slot = match signature.tensor_parameters().nth(position).filter(|_| by_position) {
                // A sole parameter that is needed would take any name.
                Some((parameter, _, Container::Tensor)) if !signature.has_parameter(&spec.name) => {
                    Slot { parameter, key: String::new() }
                }
                _ => slot.map_err(mismatch)?,
            };
            known.push(KnownInput { slot, spec: spec.clone(), example_shape });
        }
        let mut slots: Vec<_> = known.iter().map(|input| &input.slot).collect();
        slots.sort_by(|a, b| call_order(a).cmp(&call_order(b)));
        signature.check_complete(&slots).map_err(mismatch)?;
        Ok(Self { known, is_declared: true, ..signature })
    }

    /// The parameters that take tensors, with their indices.
    fn tensor_parameters(&self) -> impl Iterator<Item = (usize, &Parameter, Container)> + Clone {
        let parameters = self.parameters.iter().enumerate();
        parameters.filter_map(|(index, parameter)| Some((index, parameter, parameter.container?)))
    }

    fn has_parameter(&self, name: &str) -> bool {
        self.parameters.iter().any(|parameter| parameter.name == name)
    }

    /// The names that callers can use.
    pub fn names(&self) -> Vec<String> {
        if !self.known.is_empty() {
            return self.known.iter().map(|input| input.spec.name.clone()).collect();
        }
        let name = |(_, Parameter { name, .. }, container): (_, &Parameter, _)| match container {
            Container::Tensor => name.clone(),
            Container::Sequence => format!("{name}.INDEX"),
            Container::Dict => format!("{name}.KEY"),
        };
        self.tensor_parameters().map(name).collect()
    }

    pub fn known_input(&self, slot: &Slot) -> Option<&KnownInput> {
        self.known.iter().find(|input| input.slot == *slot)
    }

    pub fn name_of(&self, slot: &Slot) -> String {
        self.known_input(slot)
            .map_or_else(|| slot.name(&self.parameters), |input| input.spec.name.clone())
    }

    pub fn slot_for(&self, name: &str, position: usize) -> Result<Slot> {
        let slot = |parameter, key: &str| Ok(Slot { parameter, key: key.to_owned() });
        if let Some(input) = self.known.iter().find(|input| input.spec.name == name) {
            return Ok(input.slot.clone());
        }
        for (index, parameter, container) in self.tensor_parameters() {
            let Some(rest) = name.strip_prefix(&parameter.name) else { continue };
            match (container, rest.strip_prefix('.')) {
                (Container::Tensor, _) if rest.is_empty() => return slot(index, ""),
                // One array under this name could be one tensor or a list of them.
                (Container::Sequence, _) if rest.is_empty() => {
                    bail!("{name} is a list: send its tensors as {name}.0, {name}.1 and so on");
                }
                (Container::Sequence, Some(key)) if key.parse::<usize>().is_ok() => {
                    return slot(index, key);
                }
                (Container::Dict, Some(key)) => return slot(index, key),
                _ => {}
            }
        }
        let all = self.tensor_parameters();
        let only_input = sole(all.clone())
            .or_else(|| sole(all.clone().filter(|(_, parameter, _)| !parameter.optional)));
        let only_dict = sole(all.filter(|(.., container)| *container == Container::Dict));
        match (&self.known[..], only_dict, only_input) {
            ([only], ..) if self.is_declared || name.is_empty() => Ok(only.slot.clone()),
            (_, Some((index, ..)), _) if !name.is_empty() => slot(index, name),
            (_, _, Some((index, _, Container::Tensor))) => slot(index, ""),
            (_, _, Some((index, _, Container::Sequence))) => slot(index, &position.to_string()),
            _ if name.is_empty() => Err(self.refuse("the body must name its inputs")),
            _ => Err(self.refuse_unknown(name)),
        }
    }

    fn refuse(&self, problem: &str) -> Error {
        bad_input!("{problem}; the model takes {}", listed(self.names()))
    }

    fn refuse_unknown(&self, name: &str) -> Error {
        self.refuse(&format!("there is no input {}", quoted(name)))
    }

    pub fn bind(&self, Request { inputs, form }: Request) -> Result<Bound> {
        let mut columns = Vec::with_capacity(inputs.len());
        let named: Vec<String> = match inputs.len() {
            1 => Vec::new(),
            _ => inputs.iter().map(|input| input.name.clone()).collect(),
        };
        for (position, Input { name, values }) in inputs.into_iter().enumerate() {
            let slot = self.slot_for(&name, position)?;
            // A sole input takes any name, but not a second one.
            if !name.is_empty()
                && name != self.name_of(&slot)
                && named.contains(&self.name_of(&slot))
            {
                return Err(self.refuse_unknown(&name));
            }
            columns.push(Column { slot, values });
        }
        columns.sort_by(|a, b| call_order(&a.slot).cmp(&call_order(&b.slot)));
        self.check_complete(&columns.iter().map(|column| &column.slot).collect::<Vec<_>>())?;

        let is_flat = |column: &Column| column.values.tensor.shape().len() == 1;
        let maybe_one_row = form == Form::Arrays && columns.iter().all(is_flat);
        let mut has_rows = !maybe_one_row;
        let mut added_batch_axis = false;
        if self.is_declared {
            added_batch_axis = maybe_one_row
                && self.known.iter().all(|input| matches!(input.spec.shape[..], [-1, _]));
            has_rows = self.known.iter().all(|input| input.spec.shape.first() == Some(&-1));
            self.conform(&mut columns, form, added_batch_axis)?;
        }
        let rows = columns.first().and_then(|column| column.values.tensor.rows()).filter(|&rows| {
            let tensors = || columns.iter().map(|column| &column.values.tensor);
            has_rows
                && tensors().all(|tensor| tensor.rows() == Some(rows) && !tensor.data().is_empty())
        });
        Ok(Bound { columns, rows, added_batch_axis })
    }

    /// `slots` are in call order.
    fn check_complete(&self, slots: &[&Slot]) -> Result<()> {
        if let Some(pair) = slots.windows(2).find(|pair| pair[0] == pair[1]) {
            let name = quoted(&pair[0].name(&self.parameters));
            return Err(self.refuse(&format!("more than one input is given for {name}")));
        }
        for (index, Parameter { name, optional, .. }, container) in self.tensor_parameters() {
            let mut given =
                slots.iter().filter(|slot| slot.parameter == index).enumerate().peekable();
            if given.peek().is_none() && !optional {
                return Err(self.refuse(&format!("input {name} is missing")));
            }
            if container == Container::Sequence
                && let Some((missing, _)) =
                    given.find(|(position, slot)| slot.key != position.to_string())
            {
                return Err(self.refuse(&format!("input {name}.{missing} is missing")));
            }
        }
        Ok(())
    }

    /// Holds the inputs to the declared signature, giving rows the shape that their format lost.
    fn conform(&self, columns: &mut [Column], form: Form, add_batch_axis: bool) -> Result<()> {
        if let Some(missing) =
            self.known.iter().find(|input| columns.iter().all(|column| column.slot != input.slot))
        {
            return Err(self.refuse(&format!("input {} is missing", missing.spec.name)));
        }
        for Column { slot, values } in columns {
            let Some(KnownInput { spec, example_shape, .. }) = self.known_input(slot) else {
                return Err(self.refuse_unknown(&slot.name(&self.parameters)));
            };
            let given = values.tensor.shape().to_vec();
            match (&given[..], example_shape.as_deref()) {
                (&[length], _) if add_batch_axis => *values = values.reshaped(&[1, length])?,
                (&[rows, width], Some([_, row @ ..]))
                    if matches!(form, Form::Records | Form::SeparateRecords)
                        && row.iter().product::<usize>() == width =>
                {
                    *values = values.reshaped(&[&[rows], row].concat())?;
                }
                _ => {}
            }
            let datatype = values.tensor.datatype();
            if datatype != spec.datatype || !spec.allows(values.tensor.shape()) {
                bail!(
                    "input {} is {datatype} {given:?}, but the model takes {} {:?}",
                    spec.name,
                    spec.datatype,
                    spec.shape
                );
            }
        }
        Ok(())
    }

    pub fn specs(&self) -> Vec<TensorSpec> {
        if !self.known.is_empty() {
            return self.known.iter().map(|input| input.spec.clone()).collect();
        }
        let unknown = |name| TensorSpec { name, datatype: Datatype::Fp32, shape: vec![-1] };
        self.names().into_iter().map(unknown).collect()
    }
}

/// Shorter keys come first, which puts a list's item 2 before its item 10.
fn call_order(slot: &Slot) -> (usize, usize, &str) {
    (slot.parameter, slot.key.len(), &slot.key)
}

fn sole<T>(mut items: impl Iterator<Item = T>) -> Option<T> {
    items.next().filter(|_| items.next().is_none())
}
