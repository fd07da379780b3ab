from tests.generated import chart, reference

for path, text in chart.wanted().items():
    path.write_text(text)
reference.PAGE.write_text(reference.wanted())
