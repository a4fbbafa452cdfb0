"""The peer of `berth transform` for Parquet: MODEL INPUT OUTPUT, in batches."""

import sys

import numpy as np
import pyarrow
import pyarrow.parquet
import torch

model = torch.jit.load(sys.argv[1]).eval()
schema = pyarrow.schema({"output_0": pyarrow.list_(pyarrow.float32(), 4)})
output = pyarrow.parquet.ParquetWriter(sys.argv[3], schema, use_dictionary=False)
with output, torch.inference_mode():
    for batch in pyarrow.parquet.ParquetFile(sys.argv[2]).iter_batches():
        columns = np.stack([column.to_numpy() for column in batch.columns])
        answers = model(torch.from_numpy(columns).T).numpy()
        lists = pyarrow.FixedSizeListArray.from_arrays(answers.ravel(), 4)
        output.write_table(pyarrow.table([lists], schema))
