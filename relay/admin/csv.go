package admin

import (
	"encoding/csv"
	"io"
	"strconv"
	"strings"

	"github.com/device-relay/device-relay/protocol"
)

func writeUsageCSV(out io.Writer, rows []protocol.UsageRow) error {
	figure := func(f float64) string { return strconv.FormatFloat(f, 'f', -1, 64) }
	records := [][]string{{"day", "tenant", "leases", "device_minutes", "wait_seconds", "longest_wait_seconds", "unserved"}}
	for _, row := range rows {
		records = append(records, []string{
			row.Day, spreadsheetText(row.Tenant), strconv.FormatInt(row.Leases, 10), figure(row.DeviceMinutes),
			figure(row.WaitSeconds), figure(row.LongestWaitSeconds), strconv.FormatInt(row.Unserved, 10),
		})
	}
	return csv.NewWriter(out).WriteAll(records)
}

// spreadsheetText keeps a spreadsheet from taking a cell for a formula.
func spreadsheetText(cell string) string {
	if strings.IndexAny(cell, "=+-@\t\r\n") == 0 {
		return "'" + cell
	}
	return cell
}
