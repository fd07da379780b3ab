from tests.generated import chart, dashboard, reference

for path, text in chart.wanted().items():
    path.write_text(text)
dashboard.FILE.write_text(dashboard.wanted())
for page in reference.PAGES:
    page.write_text(reference.wanted(page))
