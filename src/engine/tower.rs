//! Runs a model's tower on images, on spectra or on texts.

use berth_checkpoint::spec::{Connector, Front, Interpolation, Patches, Stage, Tower};
use berth_core::{media::TowerInput, tensor::HostTensor};
use tch::{Kind, Tensor};

use crate::{
    all_reduce::AllReduce,
    options::Result,
    pass,
    rotation::Position,
    segments::Segments,
    stages,
    uncached::{Uncached, convolve},
    weights::Weights,
};

/// Each has the rows of all the inputs, in their order.
pub struct States {
    pub last: Tensor,
    /// One for each of the connector's.
    pub taps: Vec<Tensor>,
}

/// Each input has its adapter.
pub fn encode(
    weights: &Weights,
    tower: &Tower,
    inputs: &[(u64, &TowerInput)],
    all_reduce: &AllReduce,
) -> Result<States> {
    let stack = &tower.stack;
    let States { last, taps } =
        encode_up_to(weights, tower, inputs, stack.branches.len(), all_reduce)?;
    let segments = &segments_of(weights, tower, inputs)?;
    Ok(States { last: weights.norm(stack.final_norm, last, segments)?, taps })
}

fn segments_of<'a>(
    weights: &'a Weights,
    tower: &Tower,
    inputs: &[(u64, &TowerInput)],
) -> Result<Segments<'a>> {
    weights.segments(inputs.iter().map(|&(adapter, input)| (adapter, tower.length_of(input))))
}

/// Through so many branches, and no final norm.
pub fn encode_up_to(
    weights: &Weights,
    tower: &Tower,
    inputs: &[(u64, &TowerInput)],
    branches: usize,
    all_reduce: &AllReduce,
) -> Result<States> {
    let stack = &tower.stack;
    let segments = &segments_of(weights, tower, inputs)?;
    let positions =
        &Vec::from_iter(inputs.iter().flat_map(|(_, input)| positions_of(tower, input)));
    let mut x = None;
    if weights.shard.index == 0 {
        let rows = inputs.iter().map(|&(adapter, input)| embed(weights, tower, adapter, input));
        let rows = Tensor::f_cat(&rows.collect::<Result<Vec<_>>>()?, 0)?;
        x = Some(pass::add_positions(weights, stack, segments, rows, positions)?);
    }
    let mut x = all_reduce.sum(x, weights.options.device)?;
    let blocks = Uncached { weights, stack, segments, positions, all_reduce };
    let mut taps = Vec::new();
    let mut done = 0;
    for &(block_count, _) in tower.connector.iter().flat_map(|connector| &connector.taps) {
        let end = stack.branches_in(block_count);
        x = blocks.run(x, done..end)?;
        taps.push(x.copy());
        done = end;
    }
    Ok(States { last: blocks.run(x, done..branches)?, taps })
}

fn positions_of(tower: &Tower, input: &TowerInput) -> impl Iterator<Item = Position> + use<> {
    let length = tower.length_of(input);
    let columns = match (input, tower.patches()) {
        (TowerInput::Values(pixels), Some(patches)) => Some(pixels.shape()[3] / patches.size),
        _ => None,
    };
    (0..length).map(move |index| match columns {
        Some(columns) => Position { index: 0, length, place: [index / columns, index % columns] },
        None => Position::new(index, length),
    })
}

fn embed(weights: &Weights, tower: &Tower, adapter: u64, input: &TowerInput) -> Result<Tensor> {
    match (input, &tower.front) {
        (TowerInput::Tokens(ids), _) => {
            let ids = weights.options.indices(ids.iter().map(|&id| id as usize))?;
            pass::embed_tokens(weights, &tower.stack, &weights.one_segment(adapter, &ids)?, &ids)
        }
        (TowerInput::Values(pixels), Front::Patches(patches)) => {
            embed_patches(weights, patches, adapter, pixels)
        }
        (TowerInput::Values(spectrum), front) => {
            let all = if let Front::Convolutions(all) = front { &all[..] } else { &[] };
            let apply = |x, spec: &_| convolve(weights, *spec, &x, adapter);
            all.iter().try_fold(weights.options.upload(spectrum)?, apply)
        }
    }
}

/// With their positions.
fn embed_patches(
    weights: &Weights,
    spec: &Patches,
    adapter: u64,
    pixels: &HostTensor,
) -> Result<Tensor> {
    let [size, frames] = [spec.size, spec.frames].map(|count| count as i64);
    // Rows by columns by channels by frames, and then a square's own rows and columns.
    let squares =
        weights.options.upload(pixels)?.f_unfold(2, size, size)?.f_unfold(3, size, size)?;
    let squares =
        squares.f_permute([2, 3, 1, 0, 4, 5])?.f_expand([-1, -1, -1, frames, -1, -1], false)?;
    let grid = [squares.size()[0], squares.size()[1]];
    let squares = squares.f_reshape([grid[0] * grid[1], -1])?;
    let mut x =
        weights.linear(spec.projection, &squares, &weights.one_segment(adapter, &squares)?)?;
    if let Some(token) = spec.class_token {
        let row = weights.parameter(token)?.f_to_kind(weights.options.kind)?.f_unsqueeze(0)?;
        x = Tensor::f_cat(&[row, x], 0)?;
    }
    Ok(x.f_add_(&positions_on(weights, spec, adapter, grid)?)?)
}

fn positions_on(weights: &Weights, spec: &Patches, adapter: u64, grid: [i64; 2]) -> Result<Tensor> {
    let layer = &weights.layers[spec.positions];
    let rows = weights.options.indices(0..layer.shape.inputs())?;
    let table = layer.embed(&rows, &weights.one_segment(adapter, &rows)?)?;
    let side = spec.side as i64;
    let Some(interpolation) = spec.interpolation.filter(|_| grid != [side; 2]) else {
        return Ok(table);
    };
    let first = i64::from(spec.class_token.is_some());
    let square = table.f_narrow(0, first, side * side)?.f_view([1, side, side, -1])?;
    let square = square.f_to_kind(Kind::Float)?.f_permute([0, 3, 1, 2])?;
    let fitted = match interpolation {
        Interpolation::Bicubic => square.f_upsample_bicubic2d(grid, false, None, None)?,
        Interpolation::Bilinear => square.f_upsample_bilinear2d(grid, true, None, None)?,
    };
    let fitted = fitted.f_permute([0, 2, 3, 1])?.f_flatten(0, 2)?.f_to_kind(table.kind())?;
    Ok(Tensor::f_cat(&[table.f_narrow(0, 0, first)?, fitted], 0)?)
}

/// From the tower's rows for one image to those of its tokens, which have this many columns.
pub fn connect(
    weights: &Weights,
    (connector, stages): (&Connector, &[Stage]),
    states: &Tensor,
    columns: usize,
    adapter: u64,
) -> Result<Tensor> {
    let [merged, columns] = [connector.merged, columns].map(|count| count as i64);
    let width = states.size2()?.1;
    let squares = states.f_view([-1, merged, columns, merged, width])?.f_transpose(1, 2)?;
    let squares = squares.f_reshape([-1, merged * merged, width])?;
    let x = if connector.averages {
        squares.f_mean_dim(1, false, None)?
    } else {
        squares.f_flatten(1, 2)?
    };
    stages::apply(weights, stages, x, adapter)
}
