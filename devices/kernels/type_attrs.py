"""The type and number attrs that several families of ops have, under TensorFlow's names.

In a kernel's signature, a TypeVar stands for the attr of its name. A family declares for itself
those that no other has.
"""

from typing import TypeVar

Index = TypeVar("Index")
RAGGED_RANK = TypeVar("RAGGED_RANK")
S = TypeVar("S")
Taxis = TypeVar("Taxis")
Tidx = TypeVar("Tidx")
Tin = TypeVar("Tin")
Tindex = TypeVar("Tindex")
Tindices = TypeVar("Tindices")
Tlen = TypeVar("Tlen")
Tnumsegments = TypeVar("Tnumsegments")
Tout = TypeVar("Tout")
Tpaddings = TypeVar("Tpaddings")
Treal = TypeVar("Treal")
Tseed = TypeVar("Tseed")
Tshape = TypeVar("Tshape")
Tsplits = TypeVar("Tsplits")
Tvalues = TypeVar("Tvalues")
U = TypeVar("U")
dtype = TypeVar("dtype")
element_dtype = TypeVar("element_dtype")
index_type = TypeVar("index_type")
num_split = TypeVar("num_split")
out_type = TypeVar("out_type")
output_type = TypeVar("output_type")
shape_type = TypeVar("shape_type")
