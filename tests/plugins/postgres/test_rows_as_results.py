"""A tool can return what asyncpg fetched."""

import pytest

from tests.plugins.tools.calling import calling

pytestmark = pytest.mark.slow


async def test_records_reach_the_model_by_column(tmp_path, sql):
    async def stock():
        return await sql("select 'kettle' as item, 1.50 as id, date '2030-03-01' as id", fetch=True)

    async with calling(tmp_path, tools=[stock], store=":memory:") as call:
        assert await call.ok("stock") == '[{"item":"kettle","id":"1.50","id_2":"2030-03-01"}]'
