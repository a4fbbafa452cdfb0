//! Every kernel against libtorch, over odd shapes, on each instruction set that is here and on
//! plain-code twins of the others.

use berth_kernels::*;
use proptest::prelude::*;
use tch::{Device, Kind, Tensor};

use crate::transfer::{floats, floats_mut};

fn any_isa() -> impl Strategy<Value = Isa> {
    prop::sample::select([Isa::available(), vec![Isa::Narrow, Isa::Wide, Isa::Matrices]].concat())
}

fn any_packing() -> impl Strategy<Value = (Isa, Storage)> {
    let is_possible = |&(isa, storage): &(Isa, _)| storage != Storage::Bf16Pairs || isa.has_bf16();
    (any_isa(), prop::sample::select(&Storage::ALL[..])).prop_filter("needs BF16", is_possible)
}

fn any_float() -> impl Strategy<Value = (Float, Kind)> {
    let all =
        [(Float::Fp32, Kind::Float), (Float::Bf16, Kind::BFloat16), (Float::Fp16, Kind::Half)];
    prop::sample::select(all.to_vec())
}

fn on_two_threads(work: impl FnOnce()) {
    together(2, || (), work);
}

fn random<const RANK: usize>(shape: [usize; RANK]) -> Tensor {
    Tensor::randn(shape.map(|size| size as i64), (Kind::Float, Device::Cpu))
}

fn all(tensor: &Tensor) -> &[f32] {
    floats(tensor).unwrap()
}

fn all_mut(tensor: &mut Tensor) -> &mut [f32] {
    floats_mut(tensor).unwrap()
}

fn dense(float: Float, matrix: &Tensor) -> Dense<'_> {
    let length = matrix.numel() * matrix.kind().elt_size_in_bytes();
    // SAFETY: these tests' tensors are contiguous.
    let bytes = unsafe { std::slice::from_raw_parts(matrix.data_ptr().cast(), length) };
    Dense { float, bytes, width: matrix.size()[1] as usize }
}

fn largest(tensor: &Tensor) -> f64 {
    tensor.abs().max().double_value(&[])
}

#[track_caller]
fn assert_close(actual: &Tensor, wanted: &Tensor, tolerance: f64) {
    let error = largest(&(actual.reshape_as(wanted) - wanted));
    assert!(error <= tolerance, "off by {error}");
}

fn pack(isa: Isa, storage: Storage, weight: &Tensor) -> Packed {
    let (outputs, inputs) = weight.size2().unwrap();
    let inputs = inputs as usize;
    let values = all(weight);
    let read =
        |output: usize, row: &mut [f32]| row.copy_from_slice(&values[output * inputs..][..inputs]);
    Packed::new(isa, storage, [outputs as usize, inputs], &read).unwrap()
}

fn unpack(packed: &Packed) -> Tensor {
    let mut kept = random([packed.outputs, packed.inputs]);
    for (output, row) in all_mut(&mut kept).chunks_exact_mut(packed.inputs).enumerate() {
        packed.read(output, row);
    }
    kept
}

fn product(matrices: &[&Packed], x: &Tensor) -> Tensor {
    let count = x.size()[0] as usize;
    let width = matrices.iter().map(|matrix| matrix.outputs).sum();
    let mut y = random([count, width]);
    let mut encoded = vec![f32::NAN; count * matrices[0].encoded_width()];
    matrices[0].encode(all(x), &mut encoded);
    on_two_threads(|| multiply(matrices, all(x), &encoded, all_mut(&mut y), width));
    y
}

/// Each group of a row's values, in whole steps of its own.
fn in_8_bits(x: &Tensor, group: i64, step_of: fn(&Tensor) -> Tensor) -> Tensor {
    let round = |values: &Tensor| {
        let step = step_of(values);
        (values * step.reciprocal()).round() * step
    };
    Tensor::cat(&Vec::from_iter(x.split(group, 1).iter().map(round)), 1)
}

fn plain_step(values: &Tensor) -> Tensor {
    values.abs().amax([1], true) / 127.0
}

/// Without VNNI, four products share 16 bits.
fn coarse_step(values: &Tensor) -> Tensor {
    let (rows, width) = values.size2().unwrap();
    let group = values.abs().pad([0, 64 - width], "constant", 0.0).view([rows, 2, 2, 8, 2]);
    let sum = |all: Tensor, axis| all.sum_dim_intlist(axis, false, Kind::Float);
    sum(sum(group, 2), 3).view([rows, -1]).amax([1], true) / 126.0
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(160))]

    #[test]
    fn products(
        (isa, storage) in any_packing(),
        // The second kind has several blocks of rows, and the third takes panels in pairs.
        (count, inputs, outputs) in prop_oneof![
            6 => (1..20_usize, 1..300_usize, 1..70_usize),
            1 => (99..110_usize, 2000..2100_usize, 1..9_usize),
            2 => (24..50_usize, 1..70_usize, 65..200_usize),
        ],
    ) {
        tch::manual_seed((count * inputs * outputs) as i64);
        let x = random([count, inputs]);
        let weight = random([outputs, inputs]);
        let packed = pack(isa, storage, &weight);
        let kept = unpack(&packed);
        match storage {
            Storage::Fp32 => assert_close(&kept, &weight, 0.0),
            Storage::Bf16 | Storage::Bf16Pairs => assert_close(&kept, &weight.to_kind(Kind::BFloat16), 0.0),
            Storage::Fp16 => assert_close(&kept, &weight.to_kind(Kind::Half), 0.0),
            Storage::Int8 | Storage::W8a8 => assert_close(&kept, &weight, largest(&weight) / 253.0),
            Storage::Int4 => assert_close(&kept, &weight, largest(&weight) / 7.0),
        }
        let rounded = match storage {
            Storage::Bf16Pairs => x.to_kind(Kind::BFloat16).to_kind(Kind::Float),
            Storage::W8a8 if ["AVX2", "AVX-512"].contains(&isa.name()) => in_8_bits(&x, 64, coarse_step),
            Storage::W8a8 => in_8_bits(&x, 64, plain_step),
            Storage::Int4 => in_8_bits(&x, 32, plain_step),
            _ => x.shallow_clone(),
        };
        let y = product(&[&packed, &packed], &x);
        let each = if storage == Storage::Int8 { 5e-4 } else { 2e-5 };
        assert_close(&y, &rounded.mm(&kept.tr()).repeat([1, 2]), each * (inputs as f64).sqrt());
        // A row has the same bits alone.
        assert_close(&product(&[&packed, &packed], &x.narrow(0, -1, 1)), &y.narrow(0, -1, 1), 0.0);
    }

    #[test]
    fn a_matrix_unit_takes_any_number_of_rows(count in 1..100_usize, inputs in 1..100_usize, outputs in 1..70_usize) {
        let [x, weight] = [count, outputs].map(|rows| random([rows, inputs]).to_kind(Kind::BFloat16).to_kind(Kind::Float));
        let packed = pack(Isa::Matrices, Storage::Bf16Pairs, &weight);
        let y = product(&[&packed], &x);
        assert_close(&y, &x.mm(&weight.tr()), 1e-4);
        assert_close(&product(&[&packed], &x.narrow(0, -1, 1)), &y.narrow(0, -1, 1), 0.0);
    }

    #[test]
    fn a_row_that_is_not_finite_spoils_only_itself((isa, storage) in any_packing(), at in 0..67_usize) {
        let mut x = random([3, 67]);
        all_mut(&mut x)[67 + at] = f32::NAN;
        let y = product(&[&pack(isa, storage, &random([19, 67]))], &x);
        assert!(all(&y).iter().enumerate().all(|(index, value)| value.is_nan() == (index / 19 == 1)));
    }

    #[test]
    fn a_weight_that_is_not_finite_is_not_rounded_away((isa, storage) in any_packing(), at in 0..67_usize) {
        let mut weight = random([3, 67]);
        all_mut(&mut weight)[67 + at] = f32::NAN;
        assert!(all(&product(&[&pack(isa, storage, &weight)], &random([1, 67])))[1].is_nan());
    }

    #[test]
    fn the_largest_values_overflow_nothing((isa, storage) in any_packing(), sign in prop::sample::select(&[-1.0, 1.0][..])) {
        let weight = Tensor::arange(256, (Kind::Float, Device::Cpu)).ne(0).to_kind(Kind::Float).view([1, -1]);
        let y = product(&[&pack(isa, storage, &weight)], &(weight.ones_like() * sign));
        assert_close(&y, &Tensor::from(255.0 * sign), 5.0);
    }

    #[test]
    fn attention(
        isa in any_isa(),
        (float, kind) in any_float(),
        (kv_heads, sharing, size) in (1..3_usize, 1..4_usize, 1..70_usize),
        (count, earlier) in (prop_oneof![Just(1), 1..60_usize], prop_oneof![4 => 0..40_usize, 1 => 250..300_usize]),
        before in prop_oneof![Just(usize::MAX), 0..50_usize],
        after in prop_oneof![Just(usize::MAX), Just(0), 0..50_usize],
    ) {
        let heads = Heads { query_heads: kv_heads * sharing, scale: 0.3, before, after, ..Heads::default() };
        let length = earlier + count;
        let blocks = Vec::from_iter((0..length.div_ceil(BLOCK_TOKENS)).map(|index| (7 * index + 3) % 23));
        let mut memory = vec![u32::MAX; 23 * BLOCK_TOKENS * 2 * kv_heads * size];
        let mut cache = Cache::new(float, kv_heads, size, bytemuck::cast_slice_mut(&mut memory));
        let [keys, values] = [0, 1].map(|_| random([length, kv_heads, size]));
        for token in 0..length {
            let slot = blocks[token / BLOCK_TOKENS] * BLOCK_TOKENS + token % BLOCK_TOKENS;
            let both = [&keys, &values].map(|part| part.get(token as i64));
            // SAFETY: no other thread has the cache.
            unsafe { cache.store(&[slot], |_| both.each_ref().map(all)) };
        }
        let mut run = |queries: &Tensor| {
            let count = queries.size()[0] as usize;
            let start = length - count;
            let first_block = start.saturating_sub(before) / BLOCK_TOKENS;
            let spans = Vec::from_iter(Span { rows: 0..count, start, length, first_block, blocks: &blocks[first_block..], sees_ahead: false }.split());
            let mut mixed = queries.zeros_like();
            let queries = (all(queries), heads.query_heads * size);
            on_two_threads(|| attend(isa, heads, queries, &mut cache, &spans, all_mut(&mut mixed)));
            mixed
        };
        let queries = random([count, heads.query_heads, size]);
        let mixed = run(&queries);

        let [keys, values] = [keys, values].map(|all| all.to_kind(kind).to_kind(Kind::Float).transpose(0, 1));
        let every = Tensor::ones([count as i64, length as i64], (Kind::Bool, Device::Cpu));
        let mask = Some(every.tril((earlier + after.min(1000)) as i64).triu(earlier as i64 - before.min(1000) as i64));
        let wanted = Tensor::scaled_dot_product_attention(&queries.transpose(0, 1), &keys, &values, mask, 0.0, false, 0.3, true);
        assert_close(&mixed.transpose(0, 1), &wanted, 3e-5);
        // A token has the same bits alone.
        assert_close(&run(&queries.narrow(0, -1, 1)), &mixed.narrow(0, -1, 1), 0.0);
    }

    #[test]
    fn norms_and_activations(isa in any_isa(), width in 2..150_usize) {
        let x = random([width]) * 30.0;
        let weight = random([width]);
        let changed = |x: &Tensor, change: &dyn Fn(&mut [f32])| {
            let mut y = x.copy();
            change(all_mut(&mut y));
            y
        };
        let norm = |is_centred| changed(&x, &|row| normalise(isa, row, all(&weight), 1e-5, is_centred));
        assert_close(&norm(false), &x.rms_norm([width as i64], Some(&weight), 1e-5), 1e-5);
        assert_close(&norm(true), &x.layer_norm([width as i64], Some(&weight), None, 1e-5, false), 1e-5);

        assert!(changed(&x, &|row| activate(isa, Activation::Silu, row)).allclose(&x.silu(), 1e-6, 1e-30, false));
        for x in [&x / 30.0, x] {
            let exact = x.to_kind(Kind::Double);
            for (activation, wanted) in [
                (Activation::Gelu, exact.gelu("none")),
                (Activation::GeluTanh, exact.gelu("tanh")),
                (Activation::Relu, exact.relu()),
                (Activation::Sigmoid, exact.sigmoid()),
                (Activation::Tanh, exact.tanh()),
            ] {
                let y = changed(&x, &|row| activate(isa, activation, row));
                assert!(y.to_kind(Kind::Double).allclose(&wanted, 5e-7, 5e-7, false), "{activation:?}");
            }
        }
    }

    #[test]
    fn rotations(isa in any_isa(), heads in 1..5_usize, half in 1..40_usize, unturned in 0..3_usize) {
        let x = random([heads, 2 * half + unturned]);
        let angles = random([half]);
        let mut turned = x.copy();
        rotate(isa, all_mut(&mut turned), 2 * half + unturned, all(&Tensor::cat(&[angles.cos(), angles.sin()], 0)));
        let angles = Tensor::cat(&[-&angles, angles], 0);
        let parts = x.split_with_sizes([2 * half as i64, unturned as i64], 1);
        let wanted = &parts[0] * angles.cos() + parts[0].roll([half as i64], [1]) * angles.sin();
        assert_close(&turned, &Tensor::cat(&[&wanted, &parts[1]], 1), 1e-5);
    }

    #[test]
    fn adapters(isa in any_isa(), (float, kind) in any_float(), inputs in 1..90_usize, outputs in 1..150_usize, rank in 1..40_usize, count in 1..15_usize) {
        let x = random([count, inputs]);
        let [a, b, weight] = [[rank, inputs], [rank, outputs], [outputs, inputs]].map(|shape| random(shape).to_kind(kind));
        let run = |x: &Tensor| {
            // The last column belongs to another layer.
            let mut y = random([x.size()[0] as usize, outputs + 1]).zero_();
            on_two_threads(|| multiply_dense(isa, all(x), dense(float, &weight), all_mut(&mut y), outputs + 1));
            add_low_rank(isa, all(x), [dense(float, &a), dense(float, &b)], all_mut(&mut y), outputs + 1);
            y
        };
        let wide = |tensor: &Tensor| tensor.to_kind(Kind::Double);
        let wanted = wide(&x).mm(&(wide(&weight).tr() + wide(&a).tr().mm(&wide(&b))));
        let y = run(&x);
        assert_close(&y, &wanted.pad([0, 1], "constant", 0.0), 1e-4);
        assert_close(&run(&x.narrow(0, -1, 1)), &y.narrow(0, -1, 1), 0.0);
    }
}

#[test]
fn four_bits_lose_less_than_plain_rounding_to_each_groups_range() {
    tch::manual_seed(0);
    let weight = random([256, 32]);
    let least = weight.amin([1], true);
    let step = (weight.amax([1], true) - &least) / 15.0;
    let plain = ((&weight - &least) / &step).round() * step + least;
    let error = |kept: Tensor| (kept - &weight).norm().double_value(&[]);
    assert!(error(unpack(&pack(Isa::Narrow, Storage::Int4, &weight))) < 0.98 * error(plain));
}

#[test]
fn the_fastest_set_passes_its_own_check() {
    assert_eq!(best_isa().map(Isa::name), Isa::available().first().map(|isa| isa.name()));
}
