"""Each library's quick start, on small data with planted faults. A script has:

- `train(callbacks)`, which passes the callbacks as that library's users would;
- `keys(batch)`, which reads from the data itself a value that tells each example's sample from all others;
- `PLANTED`, the keys of the samples with a fault;
- `IS_SUMMED`, if its loss is a sum over the batch;
- where rows are not stacked, `owners(output, batch)`, which gives the example of each row of a layer's output.
"""
