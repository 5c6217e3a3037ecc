# %% your-parallel
assert "`self.scale`" in output or "`scale`" in output
assert "register_buffer" in output

# %% your-findings
assert "off what one device gives" in output and "own `forward`" in output

# %% your-fix
assert output.strip() == "[]"

# %% scatter-gather
assert "(2, 5) and (2, 3)" in output and "`mask` from (6,) to (3,)" in output
