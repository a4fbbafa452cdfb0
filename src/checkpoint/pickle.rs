//! Reads a state dict that `torch.save` wrote. It knows the few pickle opcodes that such a file
//! holds, and calls nothing: any other callable is an error.

use std::{
    collections::{BTreeMap, HashMap},
    io::Cursor,
    rc::Rc,
};

use berth_core::tensor::{Datatype, HostTensor};
use bytes::Bytes;

/// Deeper than any tensor's description. It keeps a drop from overflowing the stack.
const MAX_DEPTH: usize = 8;
const MAX_PICKLE_SIZE: usize = 16 << 20;
const DAMAGED: &str = "it is damaged, or not a plain state dict; save it again as safetensors";

#[derive(Clone)]
enum Object {
    Number(i64),
    Text(Rc<str>),
    Global(Rc<str>),
    Tuple(Rc<[Object]>, usize),
    /// An index into [`Machine::dicts`].
    Dict(usize),
    Storage(Datatype, Bytes),
    Tensor(Rc<HostTensor>),
    Other,
}

pub fn read_state_dict(bytes: &Bytes) -> Result<BTreeMap<String, HostTensor>, String> {
    let records = records(bytes).ok_or(DAMAGED)?;
    let pickle = records.get("data.pkl").filter(|pickle| pickle.len() <= MAX_PICKLE_SIZE);
    let mut machine = Machine {
        code: pickle.ok_or(DAMAGED)?,
        records: &records,
        stack: Vec::new(),
        marks: Vec::new(),
        memo: HashMap::new(),
        dicts: Vec::new(),
        bytes_left: bytes.len().saturating_mul(4),
        forbidden: None,
    };
    machine.run().ok_or_else(|| match &machine.forbidden {
        Some(name) => format!("it calls {name}, and berth runs no pickle code; use safetensors"),
        None => DAMAGED.to_owned(),
    })
}

/// The zip's entries without their top folder. PyTorch never compresses them.
fn records(bytes: &Bytes) -> Option<HashMap<String, Bytes>> {
    let mut archive = zip::ZipArchive::new(Cursor::new(&bytes[..])).ok()?;
    let mut records = HashMap::new();
    for index in 0..archive.len() {
        let entry = archive.by_index_raw(index).ok()?;
        let start = usize::try_from(entry.data_start()?).ok()?;
        let data = bytes.get(start..)?.get(..usize::try_from(entry.size()).ok()?)?;
        if entry.compression() == zip::CompressionMethod::Stored {
            let name = String::from_utf8_lossy(entry.name_raw());
            records.insert(name.split_once('/')?.1.to_owned(), bytes.slice_ref(data));
        }
    }
    Some(records)
}

struct Machine<'a> {
    code: &'a [u8],
    records: &'a HashMap<String, Bytes>,
    stack: Vec<Object>,
    marks: Vec<usize>,
    memo: HashMap<i64, Object>,
    dicts: Vec<Vec<Object>>,
    /// Tensors may share a storage, but a small file must not describe endless copies of one.
    bytes_left: usize,
    forbidden: Option<Rc<str>>,
}

impl<'a> Machine<'a> {
    fn run(&mut self) -> Option<BTreeMap<String, HostTensor>> {
        loop {
            match *self.take(1)?.first()? {
                b'.' => break,
                opcode => self.step(opcode)?,
            }
        }
        let Object::Dict(index) = self.stack.pop()? else { return None };
        let entry = |pair: &[Object]| match pair {
            [Object::Text(name), Object::Tensor(tensor)] => {
                Some((name.to_string(), HostTensor::clone(tensor)))
            }
            _ => None,
        };
        self.dicts[index].chunks(2).map(entry).collect()
    }

    fn step(&mut self, opcode: u8) -> Option<()> {
        let object = match opcode {
            // The protocol's number.
            0x80 => return self.take(1).map(drop),
            b'(' => {
                self.marks.push(self.stack.len());
                return Some(());
            }
            // Remember the top object, and recall one.
            b'q' | b'r' => {
                let key = self.number(if opcode == b'q' { 1 } else { 4 })?;
                self.memo.insert(key, self.stack.last()?.clone());
                return Some(());
            }
            b'h' | b'j' => {
                let key = self.number(if opcode == b'h' { 1 } else { 4 })?;
                self.memo.get(&key)?.clone()
            }
            b'K' => Object::Number(self.number(1)?),
            b'M' => Object::Number(self.number(2)?),
            b'J' => Object::Number(self.number(4)?),
            0x8a => Object::Number(self.number(1).and_then(|size| self.number(size as usize))?),
            b'X' => {
                let length = self.number(4)? as usize;
                Object::Text(str::from_utf8(self.take(length)?).ok()?.into())
            }
            b'c' => Object::Global(format!("{}.{}", self.line()?, self.line()?).into()),
            // None, True and False.
            b'N' | 0x88 | 0x89 => Object::Other,
            b')' => self.tuple(self.stack.len())?,
            0x85..=0x87 => self.tuple(self.stack.len().checked_sub(usize::from(opcode - 0x84))?)?,
            b't' => self.marks.pop().and_then(|mark| self.tuple(mark))?,
            b'}' => self.new_dict(),
            // Set one item, or all since the mark.
            b's' | b'u' => {
                let one = self.stack.len().checked_sub(2).filter(|_| opcode == b's');
                let items = one.or_else(|| self.marks.pop()).and_then(|at| self.pop_from(at))?;
                let Object::Dict(index) = self.stack.last()? else { return None };
                self.dicts[*index].extend(items);
                return Some(());
            }
            // A state dict's attributes hold only its modules' versions.
            b'b' => return self.stack.pop().map(drop),
            b'Q' => self.stack.pop().and_then(|reference| self.storage(&reference))?,
            b'R' => self.call()?,
            _ => return None,
        };
        self.stack.push(object);
        Some(())
    }

    fn take(&mut self, count: usize) -> Option<&'a [u8]> {
        self.code.split_off(..count)
    }

    fn number(&mut self, size: usize) -> Option<i64> {
        let mut bytes = [0; 8];
        bytes.get_mut(..size)?.copy_from_slice(self.take(size)?);
        Some(i64::from_le_bytes(bytes))
    }

    fn line(&mut self) -> Option<&'a str> {
        let length = memchr::memchr(b'\n', self.code)?;
        Some(str::from_utf8(self.take(length + 1)?).ok()?.trim_end())
    }

    fn pop_from(&mut self, start: usize) -> Option<Vec<Object>> {
        (start <= self.stack.len()).then(|| self.stack.split_off(start))
    }

    fn tuple(&mut self, start: usize) -> Option<Object> {
        let items = self.pop_from(start)?;
        let depth = |item: &Object| if let Object::Tuple(_, depth) = item { *depth } else { 0 };
        let depth = 1 + items.iter().map(depth).max().unwrap_or(0);
        (depth <= MAX_DEPTH).then(|| Object::Tuple(items.into(), depth))
    }

    fn new_dict(&mut self) -> Object {
        self.dicts.push(Vec::new());
        Object::Dict(self.dicts.len() - 1)
    }

    fn storage(&self, reference: &Object) -> Option<Object> {
        let Object::Tuple(parts, _) = reference else { return None };
        let [_, Object::Global(class), Object::Text(key), ..] = &parts[..] else { return None };
        let datatype = match class.strip_prefix("torch.")?.strip_suffix("Storage")? {
            "Float" => Datatype::Fp32,
            "Half" => Datatype::Fp16,
            "BFloat16" => Datatype::Bf16,
            "Double" => Datatype::Fp64,
            "Long" => Datatype::Int64,
            "Int" => Datatype::Int32,
            "Char" => Datatype::Int8,
            "Byte" | "Bool" => Datatype::Uint8,
            _ => return None,
        };
        Some(Object::Storage(datatype, self.records.get(&format!("data/{key}"))?.clone()))
    }

    fn call(&mut self) -> Option<Object> {
        let Object::Tuple(arguments, _) = self.stack.pop()? else { return None };
        let Object::Global(name) = self.stack.pop()? else { return None };
        match (&*name, &arguments[..]) {
            ("collections.OrderedDict", []) => Some(self.new_dict()),
            ("torch._utils._rebuild_parameter", [tensor, ..]) => Some(tensor.clone()),
            (
                "torch._utils._rebuild_tensor_v2",
                [Object::Storage(datatype, data), offset, shape, strides, ..],
            ) => {
                let start = size(offset)?.checked_mul(datatype.size())?;
                let data = data.slice_ref(data.get(start..)?);
                let tensor =
                    HostTensor::strided(*datatype, sizes(shape)?, &sizes(strides)?, &data)?;
                self.bytes_left = self.bytes_left.checked_sub(tensor.data().len())?;
                Some(Object::Tensor(Rc::new(tensor)))
            }
            _ => {
                self.forbidden = Some(name);
                None
            }
        }
    }
}

fn size(object: &Object) -> Option<usize> {
    if let Object::Number(number) = object { usize::try_from(*number).ok() } else { None }
}

fn sizes(object: &Object) -> Option<Vec<usize>> {
    if let Object::Tuple(items, _) = object { items.iter().map(size).collect() } else { None }
}
