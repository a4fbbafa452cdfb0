//! Every kernel against libtorch, over odd shapes, on each instruction set that is here and on
//! plain code with the widths of the others.

use berth_kernels::*;
use proptest::prelude::*;
use tch::{Device, Kind, Tensor};

use crate::transfer::{floats, floats_mut};

fn any_isa() -> impl Strategy<Value = Isa> {
    use_thread_pool(crate::shim::on_every_thread);
    prop::sample::select([Isa::available(), vec![Isa::Narrow, Isa::Wide]].concat())
}

fn random<const RANK: usize>(shape: [usize; RANK]) -> Tensor {
    Tensor::randn(shape.map(|size| size as i64), (Kind::Float, Device::Cpu))
}

fn all(tensor: &Tensor) -> &[f32] {
    floats(tensor).unwrap()
}

fn assert_close(actual: &Tensor, wanted: &Tensor, tolerance: f64) {
    let error = (actual.view_as(wanted) - wanted).abs().max().double_value(&[]);
    assert!(error <= tolerance, "off by {error}");
}

fn pack(isa: Isa, storage: Storage, weight: &Tensor) -> Packed {
    let (outputs, inputs) = weight.size2().unwrap();
    let inputs = inputs as usize;
    let values = all(weight);
    let read =
        |output: usize, row: &mut [f32]| row.copy_from_slice(&values[output * inputs..][..inputs]);
    Packed::new(isa, storage, [outputs as usize, inputs], read).unwrap()
}

fn product(weights: &Packed, x: &Tensor, bias: Option<&Tensor>) -> Tensor {
    let mut y = random([x.size()[0] as usize, weights.outputs]);
    let outputs = floats_mut(&mut y).unwrap();
    multiply(all(x), vec![Product { weights, bias: bias.map(all), outputs }]);
    y
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(96))]

    #[test]
    fn products(
        isa in any_isa(),
        storage in prop::sample::select(&Storage::ALL[..]),
        // The second kind has several blocks of rows.
        (count, inputs, outputs) in prop_oneof![6 => (1..20_usize, 1..300_usize, 1..70_usize), 1 => (50..60_usize, 2000..2100_usize, 1..9_usize)],
    ) {
        let x = random([count, inputs]);
        let weight = random([outputs, inputs]);
        let bias = random([outputs]);
        let packed = pack(isa, storage, &weight);
        let mut kept = weight.zeros_like();
        for (output, row) in floats_mut(&mut kept).unwrap().chunks_exact_mut(inputs).enumerate() {
            packed.read(output, row);
        }
        match storage {
            Storage::Fp32 => assert_close(&kept, &weight, 0.0),
            Storage::Bf16 => assert_close(&kept, &weight.to_kind(Kind::BFloat16), 0.0),
            Storage::Fp16 => assert_close(&kept, &weight.to_kind(Kind::Half), 0.0),
            Storage::Int8 => assert_close(&kept, &weight, weight.abs().max().double_value(&[]) / 253.0),
        }
        let y = product(&packed, &x, Some(&bias));
        let each = if storage == Storage::Int8 { 5e-4 } else { 2e-5 };
        assert_close(&y, &x.linear(&kept, Some(&bias)), each * (inputs as f64).sqrt());
        // A row has the same bits alone.
        assert_close(&product(&packed, &x.narrow(0, -1, 1), Some(&bias)), &y.narrow(0, -1, 1), 0.0);
    }

    #[test]
    fn a_row_that_is_not_finite_spoils_only_itself(isa in any_isa(), storage in prop::sample::select(&Storage::ALL[..]), at in 0..67_usize) {
        let mut x = random([3, 67]);
        floats_mut(&mut x).unwrap()[67 + at] = f32::NAN;
        let y = product(&pack(isa, storage, &random([19, 67])), &x, None);
        assert!(all(&y).iter().enumerate().all(|(index, value)| value.is_nan() == (index / 19 == 1)));
    }

    #[test]
    fn attention(
        isa in any_isa(),
        (kv_heads, sharing, size) in (1..3_usize, 1..4_usize, 1..70_usize),
        lengths in prop::collection::vec((prop_oneof![Just(1), 1..60_usize], 0..40_usize), 1..4),
        before in prop_oneof![Just(usize::MAX), 0..50_usize],
        after in prop_oneof![Just(usize::MAX), Just(0), 0..50_usize],
    ) {
        let heads = Heads { query_heads: kv_heads * sharing, kv_heads, size, scale: 0.3 };
        let mut spans = Vec::<Span>::new();
        let cache = random([101, 2, kv_heads, size]);
        for (count, earlier) in lengths {
            let first = spans.last().map_or(0, |last| last.rows.end);
            let slots = (0..earlier + count).map(|position| (first + 7 * position) % 101).collect();
            spans.push(Span { rows: first..first + count, slots, before, after });
        }
        let queries = random([spans[spans.len() - 1].rows.end, heads.query_heads, size]);
        let width = kv_heads * size;
        let mut mixed = queries.zeros_like();
        let memory = Memory { keys: all(&cache), values: &all(&cache)[width..], stride: 2 * width };
        attend(isa, heads, all(&queries), memory, &spans, floats_mut(&mut mixed).unwrap());

        for Span { rows, slots, .. } in spans {
            let rows_of = |tensor: &Tensor| tensor.narrow(0, rows.start as i64, rows.len() as i64).transpose(0, 1).contiguous();
            let cached = cache.index_select(0, &Tensor::from_slice(&Vec::from_iter(slots.iter().map(|&slot| slot as i64))));
            let [keys, values] = [0, 1].map(|part| cached.select(1, part).transpose(0, 1));
            let earlier = (slots.len() - rows.len()) as i64;
            let every = Tensor::ones([rows.len() as i64, slots.len() as i64], (Kind::Bool, Device::Cpu));
            let mask = Some(every.tril(earlier + after.min(1000) as i64).triu(earlier - before.min(1000) as i64));
            let wanted = Tensor::scaled_dot_product_attention(&rows_of(&queries), &keys, &values, mask, 0.0, false, 0.3, true);
            assert_close(&rows_of(&mixed), &wanted, 3e-5);
        }
    }

    #[test]
    fn norms_and_gates(isa in any_isa(), count in 1..300_usize, width in 1..150_usize) {
        let x = random([count, width]) * 30.0;
        let weight = random([width]);
        let mut y = random([count, width]);
        rms_norm(isa, all(&x), all(&weight), 1e-5, floats_mut(&mut y).unwrap());
        assert_close(&y, &x.rms_norm([width as i64], Some(&weight), 1e-5), 1e-5);

        let mut gates = x.copy();
        let wanted = x.silu() * &y;
        gate_with_silu(isa, floats_mut(&mut gates).unwrap(), all(&y));
        assert!(gates.allclose(&wanted, 1e-6, 1e-30, false));
    }

    #[test]
    fn rotations(isa in any_isa(), count in 1..9_usize, heads in 1..5_usize, half in 1..40_usize, unturned in 0..3_usize) {
        let x = random([count, heads, 2 * half + unturned]);
        let angles = random([count, 1, half]);
        let angles = Tensor::cat(&[-&angles, angles], 2);
        let mut turned = x.copy();
        let cosines = angles.cos();
        let sines = angles.sin();
        rotate(isa, floats_mut(&mut turned).unwrap(), 2 * half + unturned, 2 * half, [all(&cosines), all(&sines)]);
        let parts = x.split_with_sizes([2 * half as i64, unturned as i64], 2);
        let wanted = &parts[0] * cosines + parts[0].roll([half as i64], [2]) * sines;
        assert_close(&turned, &Tensor::cat(&[&wanted, &parts[1]], 2), 1e-5);
    }

    #[test]
    fn low_ranks(isa in any_isa(), inputs in 1..90_usize, outputs in 1..90_usize, ranks in prop::collection::vec(1..22_usize, 1..6), rows in 1..40_usize) {
        // After each one's rows comes a row of the base.
        let count = (rows + 1) * ranks.len();
        let x = random([count, inputs]);
        let mut y = random([count, outputs]);
        let pairs = Vec::from_iter(ranks.iter().map(|&rank| (random([rank, inputs]), random([rank, outputs]))));
        let wanted = y.copy();
        let mut each = Vec::new();
        for (index, ((a, b), &rank)) in pairs.iter().zip(&ranks).enumerate() {
            let first = (rows + 1) * index;
            each.push(LowRank { rows: first..first + rows, a: all(a), b: all(b), rank });
            let rows_of = |tensor: &Tensor| tensor.narrow(0, first as i64, rows as i64);
            _ = rows_of(&wanted).addmm_(&rows_of(&x).mm(&a.tr()), b);
        }
        add_low_ranks(isa, count, all(&x), floats_mut(&mut y).unwrap(), &each);
        assert_close(&y, &wanted, 1e-4);
    }
}

#[test]
fn the_fastest_set_passes_its_own_check() {
    assert_eq!(Isa::best().map(Isa::name), Isa::available().first().map(|isa| isa.name()));
}
