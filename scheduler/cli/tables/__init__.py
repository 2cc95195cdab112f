"""The tables of `trioflow predict`. Between a file and a tensor, a column is an Arrow array.

source           what every kind of input offers: its columns' names, and chunks of its rows
streams          a file as bytes or text
delimited        CSV and TSV
json_lines       JSON Lines
binary           Parquet, TFRecord, NumPy's files and folders
reading          which of those reads a file
columns          from a tensor, or from JSON's values, to a column
cells            from a column to numbers or strings, or to the row that is bad
examples         from columns to serialized Examples
feeding          which columns make which input
texts            columns as JSON
writing          CSV and JSON Lines as output
parquet_writing  Parquet as output
"""
