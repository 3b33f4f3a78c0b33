"""Launch shapes fit every GPU that has kernels, and keep the order of sums whatever the step."""

from hypothesis import example, given
from hypothesis import strategies as st

from genloop.kernels.hip import candidate_settings
from genloop.kernels.launch_config import KernelSettings, ceil_div, matmul_tiling
from genloop.kernels.schedule import MAX_INLINE_INPUT_BYTES, input_bytes
from genloop_models.planning.step_program import Matrix, Weight


@example(settings=candidate_settings(20, 64 << 10)["2 blocks"], rows=1536, columns=12288, bits=4)
@given(
    settings=st.builds(KernelSettings, st.integers(8, 160), st.sampled_from([99 << 10, 227 << 10]))
    | st.sampled_from(
        [own for count in (6, 48) for own in candidate_settings(count, 64 << 10).values()]
    ),
    rows=st.integers(1, 1 << 18),
    columns=st.integers(1, 1024).map(lambda blocks: 32 * blocks),
    bits=st.sampled_from([0, 4, 8]),
)
def test_a_matmul_fits_and_has_the_same_units_for_any_tokens(settings, rows, columns, bits):
    values = Weight("", 0, "uint8" if bits else "float16", ())
    scales = Weight("", 0, "float16", ()) if bits else None
    matrix, tiles = (
        Matrix(values, rows, columns, bits, scales, 32 if bits else 0),
        ceil_div(rows, 16),
    )
    sizes = settings.multiprocessors, input_bytes(columns, matrix)
    shapes = [matmul_tiling(settings, matrix, tiles, 1, n, *sizes, False, False) for n in (1, 4, 8)]
    if sizes[1] <= MAX_INLINE_INPUT_BYTES:
        shapes.append(matmul_tiling(settings, matrix, tiles, 1, 1, *sizes, True, True))
    assert len({(shape.unit_lines, shape.row_sums) for shape in shapes}) == 1
    assert all(shape.shared_bytes < settings.max_shared_bytes for shape in shapes)
    assert all(1 <= shape.blocks <= tiles and shape.stages >= 1 for shape in shapes)
