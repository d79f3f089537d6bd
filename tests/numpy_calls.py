"""For each name in the table of NumPy's functions, how a random program calls it.

`{a|b}` stands for one of `a` and `b`. Words in capitals are drawn by `numpy_programs.Draw`. `X` is
an array of the program, and the words after it suit that array.
"""

import re

from graphmgpu.arrays._table import WAYS

KEEP = "{|, keepdims=BOOL}"
WHERE = "{||, where=MASK}"
SUM = f"(X{{|, AXES|, AXES, DTYPE|, dtype=DTYPE}}{KEEP}{WHERE}{{||, initial=INT}}OUT)"
MAX = f"(X{{|, AXES|, axis=AXES}}{KEEP}{{||, initial=INT|, initial=INT, where=MASK}}OUT)"
MEAN = f"(X{{|, AXES|, AXES, DTYPE}}{KEEP}{WHERE}OUT)"
VAR = f"(X{{|, AXES|, AXES, FLOAT|, ddof=COUNT|, AXES, ddof=COUNT}}{KEEP}{WHERE}OUT)"
SCAN = "(X{|, AXIS|, None|, AXIS, DTYPE}OUT)"
QUANTILE = "(X, Q{|, AXES}{|, method='lower'|, method='nearest'|, method='hazen'}" + KEEP + ")"
NORM = "{|, norm='ortho'|, norm='forward'}"
JOIN = "([X, SAME{|, SAME|, X}]{||, dtype=complex})"
LIKE = "(X{|, DTYPE}{||, order=ORDER}{||, shape=ANY_SHAPE})"
PLACES = "{INT|POSITIONS|POSITIONS}"
ORTHONORMAL = "q.conj().mT @ q"

#: Several names may share the arguments that follow them.
_ARGUMENTS = {
    "matmul linalg.matmul": "(X, RIGHT)",
    "dot": "(X, {RIGHT|RIGHT|NUMBER}OUT)",
    "vdot inner kron outer linalg.outer": "(X, {SAME|ROW})",
    "tensordot linalg.tensordot": "(X, {SAME, axes=([0], [0])|RIGHT, axes=1|ROW, axes=0|SAME})",
    "matvec": "(X, ROW)",
    "vecmat": "(X, RIGHT)",
    "vecdot linalg.vecdot": "(X, {SAME|ROW|SAME, axis=AXIS})",
    "cov": "(X{|, SAME}{|, rowvar=BOOL}{||, bias=True|, ddof=COUNT}{||, fweights=COUNTS}"
    "{||, aweights=COUNTS / 2 + 1})",
    "linalg.multi_dot": "([{X|ROW}, X.T, X, RIGHT])",
    "linalg.matrix_power": "({SQUARE, INT|X, COUNT})",
    "linalg.solve": "(SQUARE, RIGHT)",
    "linalg.cholesky": "(POSITIVE{|, upper=BOOL})",
    "linalg.inv linalg.det linalg.slogdet linalg.tensorinv": "(SQUARE)",
    "linalg.cond": "({FULL|FULL, -2|SQUARE, 1|SQUARE, 'fro'})",
    "linalg.eig linalg.eigvals": "(POSITIVE)",
    "linalg.eigvalsh": "({POSITIVE|SQUARE|SQUARE, 'U'})",
    "linalg.lstsq": "(FULL, np.nan_to_num(COLUMN, posinf=1, neginf=1))",
    "linalg.svdvals": "(FULL)",
    "linalg.pinv linalg.matrix_rank": "({FULL|FULL, rtol=1e-5|POSITIVE, hermitian=True})",
    "linalg.tensorsolve": "(SQUARE, ROW)",
    "fix iscomplex isneginf isposinf isreal i0 sinc": "(X)",
    "allclose isclose": "(X, {Y|X * 1.000001}{|, 0.3|, atol=1}{|, equal_nan=BOOL})",
    "angle": "(X{|, BOOL})",
    "around round": "(X{|, INT}OUT)",
    "choose": "(X, [Y, Y, NUMBER], mode={'wrap'|'clip'})",
    "clip": "(X, {Y, Y|None, Y|Y, None|-1, 300|min=Y|max=Y}OUT)",
    "select": "([MASK, MASK], [X, Y]{|, NUMBER})",
    "where": "({X, Y, Y|X > 0, X, Y|X > 0, 1, 2.5|X})",
    "tril triu diagflat diag": "(X{|, INT})",
    "digitize": "(X, [-1, 0, 2]{|, BOOL})",
    "interp": "(X.real, [-1, 0, 2], [3, 1, 7]{|, left=0})",
    "isin": "(X, {[1, 2]|ROW}{|, invert=BOOL})",
    "searchsorted": "({[-1, 0, 2], X|np.sort(X), Y}{|, 'right'})",
    "sum nansum prod nanprod": SUM,
    "max min amax amin nanmax nanmin": MAX,
    "all any": f"(X{{|, AXES}}{KEEP}{WHERE}OUT)",
    "count_nonzero ptp median nanmedian": f"(X{{|, AXES}}{KEEP})",
    "mean nanmean": MEAN,
    "var std nanvar nanstd": VAR,
    "argmax argmin nanargmax nanargmin": f"(X{{|, AXIS|, axis=AXIS}}{KEEP}OUT)",
    "cumsum cumprod nancumsum nancumprod": SCAN,
    "average": f"(X{{|, AXES|, AXES, abs(SAME) + 1|, -1, COUNTS + 1}}{{|, returned=BOOL}}{KEEP})",
    "trace": "(X{|, INT|, INT, AXIS, AXIS}{|, dtype=DTYPE})",
    "linalg.trace linalg.diagonal": "(X{|, offset=INT})",
    "linalg.norm": f"(X{{|, ORD|, ORD, AXES|, axis=AXES}}{KEEP})",
    "linalg.vector_norm": f"(X{{|, ord=ORD}}{{|, axis=AXES}}{KEEP})",
    "linalg.matrix_norm": f"(X{{|, ord=ORD}}{KEEP})",
    "sort": "(X{|, AXIS|, None}{|, kind='stable'})",
    "argsort": "(X{|, AXIS|, None}, {kind='stable'|stable=True})",
    "partition argpartition": "(X, INT{|, AXIS|, None})",
    "quantile nanquantile percentile nanpercentile": QUANTILE,
    "gradient": "(X{|, 0.5|, np.arange(X.shape[-1]) ** 2}{|, axis=AXES}{|, edge_order=2})",
    "fft.fft fft.ifft fft.rfft fft.irfft fft.hfft fft.ihfft": (
        f"(X{{|, 5|, 4, AXIS|, axis=AXIS}}{NORM})"
    ),
    "fft.fft2 fft.ifft2 fft.rfft2 fft.irfft2 fft.fftn fft.ifftn fft.rfftn fft.irfftn": (
        f"(X{{|, axes=(AXIS, AXIS)|, (3, 4), (AXIS, AXIS)|, axes=[AXIS]}}{NORM})"
    ),
    "fft.fftshift fft.ifftshift flip squeeze": "(X{|, AXES})",
    "concatenate stack": "([X, SAME{|, SAME|, X[:0]}]{|, AXIS|, None}{||, dtype=complex}OUT)",
    "hstack vstack": JOIN,
    "dstack column_stack": "([X, {SAME|COLUMN}])",
    "block": "({[X, SAME]|[[X, SAME], [SAME, X]]|[[X], [ROW]]|[X, NUMBER]})",
    "append": "(X, {Y|[1, 2]|SAME, AXIS})",
    "insert": f"(X, {PLACES}, {{NUMBER|ROW|Y}}{{|, AXIS}})",
    "delete": f"(X, {{{PLACES}|np.s_[SLICE]}}{{|, AXIS}})",
    "repeat": "(X, {COUNT|COUNT, AXIS|COUNTS, -1})",
    "tile": "(X, {COUNT|(COUNT, 2)|(2, 1, 1, COUNT)})",
    "roll": "(X, {INT|INT, AXES|(INT, INT), (AXIS, AXIS)})",
    "pad": "(X, {COUNT|(COUNT, COUNT)}{|, constant_values=NUMBER|, 'edge'|, 'wrap'|, 'reflect'"
    "|, 'symmetric'|, 'mean'})",
    "diff": "(X{|, COUNT|, 1, AXIS}{||, prepend=NUMBER|, append=SAME})",
    "ediff1d": "(X{|, to_begin=INT|, ROW})",
    "take": f"(X, {PLACES}{{|, AXIS}}{{|, mode='wrap'|, mode='clip'}}OUT)",
    "take_along_axis": "(X, np.argsort(SAME, -1, 'stable'), -1)",
    "nonzero flatnonzero argwhere": "(X)",
    "compress": "({MASK, X|[True, False], X, AXIS|ROW, X, -1})",
    "extract": "(SAME, X)",
    "bincount": "(abs(X){|, SAME}{|, minlength=9})",
    "histogram": "(X{|, 3|, [-2, 0, 1, 5]|, 4, (-2, 2)}{|, density=True}{|, weights=abs(SAME)+1})",
    "array_equal": "(X, {Y|X.copy()}{|, BOOL})",
    "transpose": "(X{|, PERMUTATION})",
    "reshape": "(X, {-1|RESHAPED|RESHAPED}{||, ORDER}{||, copy=BOOL})",
    "ravel copy": "(X{|, ORDER})",
    "swapaxes moveaxis rollaxis": "(X, AXIS, AXIS)",
    "expand_dims": "(X, {AXES|-1|(0, 2)})",
    "matrix_transpose linalg.matrix_transpose fliplr flipud real imag": "(X)",
    "rot90": "(X{|, INT|, INT, (AXIS, AXIS)})",
    "split array_split": "(X, {2|3|[1, COUNT]}{|, AXIS})",
    "hsplit vsplit dsplit": "(X, {2|[1, COUNT]})",
    "atleast_1d atleast_2d atleast_3d broadcast_arrays": "(X{|, Y})",
    "unstack": "(X{|, axis=AXIS})",
    "diagonal": "(X{|, INT|, INT, AXIS, AXIS})",
    "einsum": "(SUBSCRIPTS)",
    "broadcast_to": "(X, (COUNT, *X.shape){|[1:]})",
    "lib.stride_tricks.sliding_window_view": "(X, {2, AXIS|(2, 1)|(1, 2), (AXIS, AXIS)})",
    "astype": "(X, DTYPE{|, copy=BOOL})",
    "nan_to_num": "(X{|, BOOL}{|, nan=INT}, posinf=9, neginf=-9)",
    "meshgrid": "(X, ROW{|, indexing='ij'}{|, sparse=BOOL})",
    "full_like": "(X, Y{|, DTYPE})",
    "zeros_like ones_like": LIKE,
    "full": "(ANY_SHAPE, NUMBER{|, DTYPE}, like=X)",
    "zeros ones": "(ANY_SHAPE{|, DTYPE}{|, order='F'}, like=X)",
    "eye tri": "(COUNT{|, COUNT, INT}{|, dtype=DTYPE}, like=X)",
    "asarray asanyarray array": "(X{|, DTYPE}, like=X)",
    "arange identity": "(COUNT, like=X)",
    "copyto": "(X, Y{|, 'unsafe'}{|, where=MASK})",
    "fill_diagonal": "(X, {NUMBER|ROW|[1, 2]}{|, BOOL})",
    "put": f"(X, {PLACES}, {{NUMBER|ROW|[1, 2]}}{{|, 'wrap'}})",
    "put_along_axis": "(X, np.argsort(SAME, -1, 'stable')[..., :2], {NUMBER|SAME[..., :2]}, -1)",
    "putmask place": "(X, SAME > 0, {NUMBER|SAME|[1, 2]})",
    "can_cast result_type": "(X, DTYPE)",
    "common_type iscomplexobj isrealobj ndim shape size min_scalar_type": "(X)",
    "diag_indices_from tril_indices_from triu_indices_from": "(X)",
    "apply_along_axis": "({np.sum|np.sort}, -1, X)",
    "apply_over_axes": "(np.sum, X, [AXIS])",
    "histogram2d": "(X, SAME, 2)",
    "histogramdd": "(X, 2)",
    "linspace geomspace logspace": "(X, 2, 3)",
    "piecewise": "(X, [X < 0], [-1, np.square])",
    "ravel_multi_index": "([X, X], (3, 3), 'wrap')",
    "unravel_index": "(abs(X), (5, 5))",
    "unique": "(X{|, True, True, True|, axis=AXIS})",
    "array_equiv convolve correlate cross linalg.cross intersect1d setdiff1d setxor1d union1d ix_ "
    "polyadd polydiv polymul polysub polyval polynomial.polynomial.polyval2d": "(X, {SAME|X})",
    "array2string array_repr array_str histogram_bin_edges lexsort packbits poly polyder polyint "
    "real_if_close roots sort_complex trapezoid trim_zeros unique_all unique_counts unique_inverse "
    "unique_values unpackbits unwrap vander lib.scimath.sqrt": "(X)",
    "cumulative_prod cumulative_sum": "(X, axis=AXIS)",
    "polyfit": "(np.arange(len(X)), X, 1)",
    "resize": "(X, ANY_SHAPE)",
    "shares_memory may_share_memory": "(X, {X|SAME})",
}

CALLS = {name: f"np.{name}{own}" for names, own in _ARGUMENTS.items() for name in names.split()}
CALLS |= {
    name: re.sub(r"np\.(\w+)\(X(, )?", r"X.\1(", CALLS[name.removeprefix("ndarray.")])
    for name in WAYS
    if name.startswith("ndarray.") and name.removeprefix("ndarray.") in CALLS
}
UFUNC_OPTIONS = "{|||, dtype=DTYPE|, dtype=DTYPE, casting='unsafe'}"
UFUNC_OUT = "{||, out=X|, out=SAME, casting='unsafe'|, out=X, where=MASK}"
CALLS |= {
    "ufunc.__call__": "{"
    f"np.UNARY(X{UFUNC_OPTIONS}{UFUNC_OUT})|np.BINARY(X, Y{UFUNC_OPTIONS}{UFUNC_OUT})"
    "|X OPERATOR Y|(X, Y OPERATOR X)[1]|{-|+|~}X|abs(X)|divmod(X, Y)|X ** {2|0.5|-1|3}|X @ RIGHT}",
    "ufunc.outer": "np.BINARY.outer(X, ROW)",
    "ufunc.reduce": f"np.{{BINARY|REDUCING|REDUCING}}.reduce(X{{|, AXES}}{KEEP}OUT)",
    "ufunc.accumulate": "np.REDUCING.accumulate(X{|, AXIS})",
    "ufunc.at": "np.add.at(X, [0, 0], 1)",
    "ufunc.reduceat": "np.add.reduceat(X, [0, 1])",
    "corrcoef": "np.corrcoef(FULL{|, rowvar=BOOL})",
    # The signs of the factors are not NumPy's, so products of them are compared.
    "linalg.qr": f"(lambda q, r: (q @ r, {ORTHONORMAL}, abs(r)))"
    "(*np.linalg.qr(FULL{|, 'complete'}))",
    "linalg.svd": "(lambda q, s, v: ((q[..., :(k := s.shape[-1])] * s[..., None, :])"
    f" @ v[..., :k, :], {ORTHONORMAL}, v @ v.conj().mT))(*np.linalg.svd(FULL{{|, BOOL}}))",
    "linalg.eigh": f"(lambda w, q: (w, (q * w[..., None, :]) @ q.conj().mT, {ORTHONORMAL}))"
    "(*np.linalg.eigh(SQUARE{|, 'U'}))",
    "empty_like": f"np.empty_like{LIKE}.shape",
    "empty": "np.empty(ANY_SHAPE, like=X).shape",
    "einsum_path": "np.einsum_path(SUBSCRIPTS)[0]",
    "ndarray.__getitem__": "{X[INDEX]|X[INDEX]|X[BASIC]|X[BASIC]|X[SAME > 0]|X.flat[FLAT]|X.T|X.mT"
    "|X.real|X.imag|X|list(X)}",
    "ndarray.__setitem__": "{X[INDEX] = VALUES|X[BASIC] = VALUES|X[INDEX] UPDATE= VALUES"
    "|X[BASIC] UPDATE= VALUES|X UPDATE= Y|X UPDATE= Y|X[SAME > 0] {=|UPDATE=} NUMBER|X @= RIGHT"
    "|X.flat[FLAT] {= [1, 2]|+= 1}|X.{real|imag} = Y|X.flat = {NUMBER|ROW}"
    "|X[::-1] = X|X[0], X[-1] = X[-1], X[0]}",
    "ndarray.transpose": "X.transpose({|PERMUTATION|*PERMUTATION})",
    "ndarray.reshape": "X.reshape({-1|RESHAPED|*RESHAPED}{|, order=ORDER})",
    "ndarray.astype": "X.astype(DTYPE{|, ORDER}{|, copy=BOOL})",
    "ndarray.compress": "X.compress([True, False]{|, AXIS})",
    "ndarray.searchsorted": "np.sort(X).searchsorted(Y)",
    "ndarray.argsort": "X.argsort({|AXIS, }kind='stable')",
    "ndarray.conj": "X.conj()",
    "ndarray.conjugate": "X.conjugate()",
    "ndarray.view": "X.view({|'i1'|'u2'|'i4'|'i8'})",
    "ndarray.flatten": "X.flatten({|ORDER})",
    "ndarray.fill": "X.fill(NUMBER)",
    "ndarray.byteswap": "X.astype('i4').byteswap(BOOL)",
    "ndarray.tobytes": "(X > 0).tobytes()",
    "ndarray.tolist": "(X > 0).tolist()",
    "ndarray.resize": "X.copy().resize(ANY_SHAPE)",
    "ndarray.strides": "len(X.strides)",
}
CALLS = {name: re.sub(r"\((?=\{\|, |OUT)", "(NOTHING", call) for name, call in CALLS.items()}
